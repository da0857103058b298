//! Fuzzes a program's commands, and what it writes in its rings and records.

use std::cell::RefCell;

use ferrib_fuzz::{reached, run};

use super::*;

thread_local! {
    static BENCH: RefCell<Option<Bench>> = const { RefCell::new(None) };
}

/// Each step is its length, a page, and its bytes. With page 0 they are a command. Otherwise the
/// first says where in the page to store the rest.
fn steps(mut input: &[u8]) {
    BENCH.with_borrow(|bench| {
        let bench = bench.as_ref().unwrap();
        let (mut program, ..) = bench.program();
        while let [len, place, rest @ ..] = input {
            let bytes;
            (bytes, input) = rest.split_at(rest.len().min((*len).into()));
            match (place % 8, bytes) {
                (0, _) => reached(if program.give(bytes).is_ok() { "done" } else { "refused" }),
                (number, [offset, bytes @ ..]) => {
                    program.store(page(number.into()) + 4 * u64::from(*offset), bytes);
                    program.relay().ring_all();
                    reached("stored");
                }
                _ => {}
            }
        }
        drop(program);
        bench.adapter.port.device().check().unwrap();
        assert_eq!(bench.monitor.verdicts(), []);
    });
}

fn extended(code: u32, request: &[u8], driver: &[u8]) -> Vec<u8> {
    let header = abi::Header { command: code, in_words: request.len() as u16 / 8, out_words: 40 };
    let provider_in_words = driver.len() as u16 / 8;
    let more = abi::ExtendedHeader {
        response: page(1),
        provider_in_words,
        provider_out_words: 2,
        reserved: 0,
    };
    [header.as_bytes(), more.as_bytes(), request, driver].concat()
}

#[test]
fn fuzz_commands_and_rings() {
    let bench = Bench::new();
    let step = |place: u8, bytes: &[u8]| [&[bytes.len() as u8, place], bytes].concat();
    let commands = |commands: &[Vec<u8>]| commands.iter().flat_map(|it| step(0, it)).collect();
    let [init, receive, send] =
        connect(1, bench.lid, 5).map(|it| command(MODIFY_QP, &[it.as_bytes()]));
    let group = abi::Multicast { gid: [0xff; 16], qp_handle: 1, mlid: 0xc001, reserved: 0 };
    let srq = abi::CreateSrq { max_wr: 7, max_sge: 1, ..Default::default() };
    let way = abi::AhAttributes { dlid: 1, is_global: 1, port_num: 1, ..Default::default() };
    let cq = abi::CreateCq { cqe: 7, comp_channel: 1, ..Default::default() };
    let wqe = [
        &[0; 4][..],
        &[0, 0, 0x89, 3, 0, 0, 0, 8, 0, 0, 0, 0],
        transfer(0x1101, page(8), page(9), 8).as_bytes(),
    ]
    .concat();
    let samples: [Vec<u8>; _] = [
        commands(&[
            create_qp(5, 2, 0),
            init,
            receive,
            send,
            destroy(QUERY_QP, 1),
            destroy(DESTROY_QP, 1),
        ]),
        commands(&[
            create_qp(5, 4, 0),
            command(ATTACH_MCAST, &[group.as_bytes()]),
            command(DETACH_MCAST, &[group.as_bytes()]),
            command(
                CREATE_AH,
                &[abi::CreateAh { attributes: way, ..Default::default() }.as_bytes()],
            ),
        ]),
        commands(&[
            command(CREATE_SRQ, &[srq.as_bytes(), [page(5), page(2), 0].as_bytes()]),
            command(MODIFY_SRQ, &[[0_u32, 2, 0, 3].as_bytes()]),
            destroy(QUERY_SRQ, 0),
            destroy(DESTROY_SRQ, 0),
        ]),
        commands(&[
            extended(EX_QUERY_DEVICE, &[0; 8], &[]),
            extended(
                EX_CREATE_CQ,
                abi::ExCreateCq { base: cq, flags: 2, reserved: 0 }.as_bytes(),
                [page(5), page(2), 128].as_bytes(),
            ),
            destroy(QUERY_PORT, 1),
            register(0, page(9) + 1, 9000, 7),
            command(DEREG_MR, &[&[0; 4]]),
            destroy(DESTROY_CQ, 1),
        ]),
        // A WQE, the CQ's arming, and the QP's send record.
        [
            step(4, &[&[0], &wqe[..]].concat()),
            step(2, &[49, 0, 0, 0, 0]),
            step(2, &[65, 0, 0, 0, 1]),
        ]
        .concat(),
    ];
    BENCH.set(Some(bench));
    run(steps, &samples, 300, &["done", "refused", "stored"]);
    BENCH.take();
}
