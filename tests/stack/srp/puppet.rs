//! A target that answers reads and writes as a script says.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ferrib::cm::{Connecting, Connection, Listener};
use ferrib::srp::internal::emit_login_reject;
use ferrib::srp::internal::iu::{
    CommandIu, Data, InitiatorIu, LoginAccept, LoginFormat, LoginRequest, Residual, ResponseIu,
    TargetIu, TaskResult,
};
use ferrib::srp::scsi::Status;
use ferrib::srp::{RejectReason, TargetAddress};
use ferrib::verbs::runtime::{Task, TaskHandle, Watch};
use ferrib::verbs::*;
use ferrib::wire::ServiceId;

use crate::rig::End;

type Script = Box<dyn FnMut(&mut Line, &CommandIu) + Send>;

pub struct Puppet {
    pub address: TargetAddress,
    /// `LOGIN` or `LOGIN multichannel`, and each IU that came, as a dump shows it.
    pub log: Arc<Mutex<Vec<String>>>,
    _task: TaskHandle,
}

impl Puppet {
    pub fn start(
        port: &Port,
        mut script: impl FnMut(&mut Line, &CommandIu) + Send + 'static,
    ) -> Self {
        Self::answering_all(port, move |line, command| match command.cdb[0] {
            0x28 | 0x2a => script(line, command),
            _ => line.describe(command),
        })
    }

    /// Its script gets every command.
    pub fn answering_all(
        port: &Port,
        script: impl FnMut(&mut Line, &CommandIu) + Send + 'static,
    ) -> Self {
        Self::spawn(port, None, Box::new(script))
    }

    /// Rejects every login with this private data.
    pub fn refusing(port: &Port, refusal: Vec<u8>) -> Self {
        Self::spawn(port, Some(refusal), Box::new(|_, _| {}))
    }

    fn spawn(port: &Port, refusal: Option<Vec<u8>>, script: Script) -> Self {
        let (listener, log) = (Listener::bind(port, ServiceId(7)).unwrap(), Arc::default());
        let player = Player {
            port: port.clone(),
            listener,
            refusal,
            script,
            line: None,
            log: Arc::clone(&log),
        };
        let _task = port.device().runtime().spawn("puppet", player).unwrap();
        Self { address: address_of(port), log, _task }
    }

    pub fn count(&self, text: &str) -> usize {
        self.log.lock().unwrap().iter().filter(|line| line.contains(text)).count()
    }

    /// Which of `words` came, in order.
    pub fn story(&self, words: &[&'static str]) -> Vec<&'static str> {
        let log = self.log.lock().unwrap();
        log.iter()
            .filter_map(|line| words.iter().copied().find(|word| line.contains(word)))
            .collect()
    }
}

pub fn address_of(port: &Port) -> TargetAddress {
    format!("id_ext=1,ioc_guid=1,dgid={},pkey=ffff,service_id=7", port.gid(0).unwrap())
        .parse()
        .unwrap()
}

/// The puppet's end of a connection.
pub struct Line {
    end: End,
    connecting: Connecting,
    connection: Option<Connection>,
    /// What ABORT TASK is answered with.
    pub abort_result: TaskResult,
    pub reset_result: TaskResult,
}

impl Line {
    pub fn send(&mut self, iu: TargetIu) {
        let mut bytes = [0; 64];
        let len = iu.emit(&mut bytes);
        self.end.qp.post_send(SendRequest::send_inline(&bytes[..len])).unwrap();
    }

    pub fn respond(&mut self, response: ResponseIu) {
        self.send(TargetIu::Response(response));
    }

    pub fn write(&mut self, to: RemoteBuffer, bytes: &[u8]) {
        let to = RemoteBuffer::new(to.address(), to.key(), bytes.len() as u64);
        self.end.qp.post_send(SendRequest::write(self.end.buffer(bytes), to)).unwrap();
    }

    /// Fills a read's buffer with `byte`, and reports success.
    pub fn serve(&mut self, command: &CommandIu, byte: u8) {
        if let Data::In(_) = command.data {
            self.write(buffer_of(command), &vec![byte; command.data.size() as usize]);
        }
        self.respond(ResponseIu::good(command.tag));
    }

    /// An old, plain disk of 1 MiB: no READ CAPACITY(16), no limits, no mode pages.
    pub fn describe(&mut self, command: &CommandIu) {
        let answer: &[u8] = match command.cdb {
            [0x00 | 0x35, ..] => return self.respond(ResponseIu::good(command.tag)),
            [0x12, 0, ..] => b"\0\0\x02\x02\x1f\0\0\0Puppet\x1b[Disk            1   ",
            [0x12, 1, 0x83, ..] => &[0, 0x83, 0, 12, 1, 3, 0, 8, 0x50, 1, 2, 3, 4, 5, 6, 7],
            [0x25, ..] => &[0, 0, 0x07, 0xff, 0, 0, 2, 0],
            _ => return self.fail(command, [5, 0x20, 0]),
        };
        self.answer(command, answer);
    }

    /// Sends as much of `answer` as the command has room for.
    pub fn answer(&mut self, command: &CommandIu, answer: &[u8]) {
        let answer = &answer[..answer.len().min(command.data.size() as usize)];
        self.write(buffer_of(command), answer);
        let data_in = Residual::between(answer.len() as u32, command.data.size());
        self.respond(ResponseIu { data_in, ..ResponseIu::good(command.tag) });
    }

    pub fn fail(&mut self, command: &CommandIu, [key, asc, ascq]: [u8; 3]) {
        let (status, sense) = (Status::CHECK_CONDITION, &[0x72, key, asc, ascq, 0, 0, 0, 0]);
        self.respond(ResponseIu { status, sense, ..ResponseIu::good(command.tag) });
    }
}

pub fn buffer_of(command: &CommandIu) -> RemoteBuffer {
    let (Data::In([piece]) | Data::Out([piece])) = command.data else {
        panic!("{command} has no direct buffer")
    };
    RemoteBuffer::new(piece.address.get(), piece.key.get(), piece.len.get().into())
}

struct Player {
    port: Port,
    listener: Listener,
    refusal: Option<Vec<u8>>,
    script: Script,
    line: Option<Line>,
    log: Arc<Mutex<Vec<String>>>,
}

impl Player {
    fn log_in(&mut self, request: ferrib::cm::Request) {
        let login = LoginRequest::parse(request.private_data(), LoginFormat::IbCm).unwrap();
        let entry = if login.add_channel { "LOGIN multichannel" } else { "LOGIN" };
        self.log.lock().unwrap().push(entry.into());
        if let Some(refusal) = &self.refusal {
            return request.reject(refusal).unwrap();
        }
        // As Linux did before it had immediate data.
        if login.max_iu_len > 4148 {
            return request.reject(&emit_login_reject(RejectReason::IU_TOO_LONG, 0)).unwrap();
        }
        let mut end = End::new(self.port.clone(), |pd| pd.queue_pair(QpKind::Reliable));
        (0..16).for_each(|_| end.qp.post_receive(end.pd.buffer(512).unwrap(), 0).unwrap());
        let accept = LoginAccept {
            tag: 0,
            credits: 8,
            max_initiator_iu_len: 64,
            max_target_iu_len: 64,
            older_channels: 0,
            immediate_data: false,
        };
        let connecting = request.reply_data(&accept.emit()).start(&end.qp).unwrap();
        let [abort_result, reset_result] = [TaskResult::DONE; 2];
        self.line = Some(Line { end, connecting, connection: None, abort_result, reset_result });
    }

    fn receive(&mut self, buffer: Buffer) {
        let line = self.line.as_mut().unwrap();
        line.connection.get_or_insert_with(|| line.connecting.establish().unwrap());
        let iu = InitiatorIu::parse(&buffer, None).unwrap();
        self.log.lock().unwrap().push(iu.to_string());
        match iu {
            InitiatorIu::Command(command) => (self.script)(line, &command),
            InitiatorIu::Task(task) => {
                let result =
                    Some(if task.task_tag == 0 { line.reset_result } else { line.abort_result });
                line.respond(ResponseIu { credits: 2, result, ..ResponseIu::good(task.tag) });
            }
            _ => {}
        }
        line.end.qp.post_receive(buffer, 0).unwrap();
    }
}

impl Task for Player {
    fn step(&mut self, _: Instant) -> Option<Instant> {
        while let Some(request) = self.listener.poll().unwrap() {
            self.log_in(request);
        }
        while let Some(completion) = self.line.as_mut()?.end.cq.poll() {
            if completion.status().is_err() {
                self.line = None;
            } else if completion.is_receive() {
                self.receive(completion.into_buffer().unwrap());
            }
        }
        self.line.as_mut()?.end.cq.arm();
        None
    }

    fn watch<'a>(&'a self, watch: &mut Watch<'a>) {
        watch.readable(self.listener.as_fd());
        self.line.iter().for_each(|line| watch.readable(line.end.cq.as_fd()));
    }
}
