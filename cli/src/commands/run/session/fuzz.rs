//! Fuzzes what a program writes to an open port, on a fabric with a subnet manager.

use std::cell::RefCell;

use ferrib::sim::{Fabric, Testbed};
use ferrib::verbs::Port;
use ferrib::verbs::runtime::Runtime;
use ferrib::wire::internal::vendor::OPENIB_OUI;
use ferrib::wire::internal::{ComponentMask, rmpp};
use ferrib::wire::mad::Record;
use ferrib::wire::mad::perf::PortCounters;
use ferrib::wire::mad::sa::{NodeRecord, PathRecord, Query};
use ferrib::wire::mad::smp::{NodeInfo, PortInfo};
use ferrib_fuzz::{reached, run};

use super::*;

const HEADER: usize = size_of::<Header>();
/// The agent that serves a vendor class. A program can send to its own port.
const SERVING_AGENT: u32 = 0;
/// How much virtual time each message gets.
const PAUSE: Duration = Duration::from_millis(100);

struct Scene {
    mad_port: MadPort,
    port: Port,
    _testbed: Testbed,
}

thread_local! {
    /// Booting takes far longer than an input, so an input that changes nothing leaves this here.
    static SCENE: RefCell<Option<Scene>> = const { RefCell::new(None) };
}

impl Scene {
    fn new() -> Self {
        let fabric = Fabric::builder().runtime(Runtime::virtual_time(1)).build().unwrap();
        let testbed = Testbed::on(fabric).unwrap();
        let port = testbed.port("a").unwrap();
        Self { mad_port: MadPort::open(&port).unwrap(), port, _testbed: testbed }
    }
}

/// Whether `mad` may change a port or the subnet manager.
fn may_change_fabric(mad: &Mad) -> bool {
    let is_query = [Method::GET, Method::GET_TABLE].contains(&mad.method());
    !is_query && (mad.class().is_smp() || mad.class() == Class::SA)
}

/// Takes the next message. A length beyond the input is cut, or most inputs would end there.
fn next_message(input: &mut &[u8]) -> Option<(Header, Message)> {
    let (mut header, rest) = Header::read_from_prefix(input).ok()?;
    if header.length as usize <= MAX_MESSAGE {
        header.length = header.length.min(input.len() as u32);
    }
    *input = rest;
    read_message(&mut header.as_bytes().chain(input)).ok()
}

/// A request with a timeout ends exactly once, under the program's agent and transaction ID.
/// Nothing panics, and the model has no complaint about what we ask of the adapter.
///
/// This does the work of the session's two threads, since virtual time has only one.
fn traffic(mut input: &[u8]) {
    let scene = SCENE.take().unwrap_or_else(Scene::new);
    let port = &scene.mad_port;
    let (deliveries, outbox) = sync_channel(64);
    let (replies, reply_outbox) = sync_channel(64);
    let mut session = Session {
        port: port.clone(),
        stream: UnixStream::pair().unwrap().0,
        deliveries,
        agents: BTreeMap::new(),
        reader: None,
        is_open: Arc::default(),
    };
    assert_eq!(session.register(Class::SYSSTAT, OPENIB_OUI, u128::MAX).unwrap(), SERVING_AGENT);

    let mut requests = Vec::new();
    let mut is_changed = false;
    for _ in 0..16 {
        let Some((header, message)) = next_message(&mut input) else { break };
        let mad = *message.mad();
        is_changed |= may_change_fabric(&mad);
        if header.timeout_ms > 0 && !mad.method().is_response() {
            requests.push((header.agent, mad.transaction_id()));
        }
        forward(port, header, message, &replies, &Arc::default());
        port.port().device().runtime().sleep(PAUSE);
    }

    for request in outbox.try_iter() {
        reached("served");
        assert_eq!(parse(&request.into_bytes(port)).0.agent, SERVING_AGENT);
    }
    let mut replies = Vec::from_iter(reply_outbox.try_iter().map(|it| parse(&it.into_bytes(port))));
    drop(session);
    if is_changed || replies.len() < requests.len() {
        // This ends the requests that still wait.
        drop(scene);
    } else {
        SCENE.set(Some(scene));
    }
    replies.extend(reply_outbox.try_iter().map(|reply| match *reply {
        Delivery::Unanswered { header, request } => (header, Mad::from_prefix(&request)),
        Delivery::Message { agent, message, .. } => {
            (Header { agent, ..Header::new_zeroed() }, Mad::from_prefix(&message))
        }
    }));
    let mut ended = Vec::new();
    for (header, mad) in replies {
        reached(if mad.method().is_response() { "answered" } else { "unanswered" });
        ended.push((header.agent, mad.transaction_id()));
    }
    requests.sort_unstable();
    ended.sort_unstable();
    assert_eq!(ended, requests);
}

/// Reads a delivery as the shim does.
fn parse(bytes: &[u8]) -> (Header, Mad) {
    let (header, body) = Header::read_from_prefix(bytes).unwrap();
    assert_eq!(header.length as usize, bytes.len());
    (header, Mad::from_prefix(body))
}

fn sample(to: &Address, timeout_ms: u32, body: &[u8]) -> Vec<u8> {
    let mut header = Header::from_source(to, 0);
    header.qkey = QKey::GSI.0.into();
    header.timeout_ms = timeout_ms;
    header.length = (HEADER + body.len()) as u32;
    [header.as_bytes(), body].concat()
}

#[test]
fn fuzz_what_a_program_sends() {
    let attributes = Scene::new().port.attributes().unwrap();
    let own = Address::from_lid(attributes.lid);
    let global = own.with_global(Global::to(Gid::link_local(attributes.guid)));
    let manager = Address::from_lid(attributes.sm_lid);
    let mut directed = Mad::request::<NodeInfo>(Class::SMP_DIRECTED, Method::GET);
    directed.set_route(&[1]);
    let vendor = Mad::with_header(Class::SYSSTAT, Method::GET, 0x12).with_oui(OPENIB_OUI);
    let long = vendor.with_rmpp(rmpp::Header::new().with_active(true));
    let mut from_unused_gid = sample(&global, 20, vendor.bytes());
    from_unused_gid[std::mem::offset_of!(Header, gid_index)] = 1;
    let samples = [
        from_unused_gid,
        sample(&Address::DIRECTED, 50, directed.bytes()),
        sample(&manager, 50, Mad::request::<PortInfo>(Class::SMP_LID, Method::GET).bytes()),
        sample(&own, 50, Mad::request::<PortInfo>(Class::SMP_LID, Method::SET).bytes()),
        sample(&manager, 50, Mad::request::<PortCounters>(Class::PERF, Method::GET).bytes()),
        sample(&manager, 50, Query::<NodeRecord>::new().to_mad(Method::GET_TABLE).bytes()),
        sample(&manager, 50, Query::<PathRecord>::new().to_mad(Method::GET_TABLE).bytes()),
        sample(&global, 20, vendor.bytes()),
        sample(&own, 0, &[long.bytes(), &[7; 300]].concat()),
    ];
    run(traffic, &samples, 60, &["answered", "unanswered", "served"]);
    SCENE.take();
}
