//! A process with one worker, which plays the sessions that the conductor orders. It sleeps
//! whenever it can and with no time limit, so a lost wakeup shows as a hang.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    os::fd::AsFd,
    pin::Pin,
    rc::Rc,
    task::{self, Poll, Waker},
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, ppoll};
use ucp::{Context, Endpoint, Listener, Tag, TagMatch, Worker};

use super::{
    argument,
    census::Census,
    fate::Fate,
    network::plug_in,
    note::{Card, Line, Meeting, Order, Outcome, Phase, Report},
    now,
    round::HANDLER,
    session::Session,
};

type Sessions = Rc<RefCell<BTreeMap<u32, Rc<Session>>>>;
type Task = Pin<Box<dyn Future<Output = Outcome>>>;

struct Node {
    worker: Worker,
    listener: Listener,
    sessions: Sessions,
    tasks: Vec<(u32, Task)>,
    /// Dropped after the worker.
    kept: Vec<Endpoint>,
    course: Rc<Course>,
}

/// A victim's way through its phases. It is in one when all of its sessions have got that far.
struct Course {
    line: Line,
    fate: Cell<Option<Fate>>,
    phase: Cell<Option<Phase>>,
}

impl Course {
    fn enter(&self, phase: Phase) {
        if let Some(fate) = self.fate.get().filter(|_| Some(phase) > self.phase.get()) {
            self.phase.set(Some(phase));
            self.line.send(&Report::Entered(phase));
            if fate.phase == phase {
                fate.arm(&self.line.socket);
            }
        }
    }
}

/// `chaos node IP [plug-in]`, with the conductor on its standard input.
pub fn node(arguments: &[String]) {
    let conductor = || Line::new(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
    let ip: IpAddr = argument(arguments, 0, "the address to listen on");
    if arguments.len() > 1 {
        plug_in(ip);
    }
    let mut line = conductor();
    let course = Rc::new(Course { line: conductor(), fate: None.into(), phase: None.into() });
    let mut node = Node::new(ip, course.clone());
    let (worker, listener) = (node.worker.address().unwrap(), node.listener.address());
    line.send(&Report::Hello(Card { pid: std::process::id(), worker, listener }));
    let quits = node.serve(&mut line);
    drop(node);
    course.enter(Phase::Left);
    while !quits && !matches!(line.recv(Duration::from_secs(3600)), None | Some(Order::Quit)) {}
}

impl Node {
    fn new(ip: IpAddr, course: Rc<Course>) -> Self {
        let mut worker = Worker::new(&Context::from_env().unwrap()).unwrap();
        let sessions = Sessions::default();
        let all = sessions.clone();
        worker.on_am(HANDLER, move |_, message| {
            let id = u64::from_le_bytes(message.header().try_into().unwrap()) >> 32;
            all.borrow()[&(id as u32)].inbox.borrow_mut().push_back(message.keep());
        });
        let all = sessions.clone();
        worker.on_error(move |endpoint, error| {
            for session in all.borrow().values().filter(|it| it.endpoint.get() == Some(endpoint)) {
                session.heard.set(error.clone()).expect("a failure is reported once");
            }
        });
        let listener = worker.listen(SocketAddr::new(ip, 0)).unwrap();
        Self { worker, listener, sessions, tasks: Vec::new(), kept: Vec::new(), course }
    }

    /// Returns true when told to quit, and false when a victim's sessions are over.
    fn serve(&mut self, line: &mut Line) -> bool {
        loop {
            let is_busy = self.worker.progress() > 0;
            // The order for a session is written before its peer can call.
            while let Some(order) = line.recv(Duration::ZERO) {
                if !self.obey(order, line) {
                    return true;
                }
            }
            while let Some(caller) = self.listener.try_incoming() {
                if let Some(session) = self.sessions.borrow().get(&(caller.client_id() as u32)) {
                    session.caller.set(Some(caller));
                }
            }
            self.poll_tasks(line);
            if line.closed || (self.tasks.is_empty() && self.course.fate.get().is_some()) {
                return line.closed;
            }
            if !is_busy && self.worker.arm().unwrap() {
                let alarm = self.sessions.borrow().values().filter_map(|it| it.alarm.get()).min();
                let signal = self.worker.signal();
                let fds = [signal.as_fd(), line.socket.as_fd()];
                let limit = alarm.map(|alarm| alarm.saturating_sub(now()).into());
                let _may_be_interrupted =
                    ppoll(&mut fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)), limit, None);
            }
        }
    }

    fn poll_tasks(&mut self, line: &Line) {
        self.tasks.retain_mut(|(id, task)| {
            let polled = task.as_mut().poll(&mut task::Context::from_waker(Waker::noop()));
            let Poll::Ready(outcome) = polled else { return true };
            let session = self.sessions.borrow_mut().remove(id).unwrap();
            self.kept.extend(session.endpoint.get().filter(|_| session.terms.keep).cloned());
            let of_session = TagMatch::masked(Tag(u64::from(*id) << 32), u64::MAX << 32);
            while let Some(left) = self.worker.tag_claim(of_session) {
                assert!(outcome.error.is_some(), "a message too many: {left:?}");
            }
            line.send(&Report::Ended(*id, outcome));
            false
        });
    }

    fn obey(&mut self, order: Order, line: &Line) -> bool {
        let session = |id| self.sessions.borrow().get(&id).cloned();
        match order {
            Order::Meet(meetings, fate) => {
                self.course.fate.set(fate);
                self.course.enter(Phase::Wireup);
                meetings.into_iter().for_each(|terms| self.start(terms));
            }
            Order::Gone(id) => session(id).into_iter().for_each(|it| it.peer_is_gone.set(true)),
            Order::Finish(id) => {
                session(id).into_iter().for_each(|it| it.last_round.set(Some(it.round.get() + 1)));
            }
            Order::Count => {
                // A dying peer may have connected, and sent its key, after its session had failed.
                while self.tasks.is_empty() && self.worker.tag_claim(TagMatch::ANY).is_some() {}
                line.send(&Report::Counted(Census::take(&self.worker)));
            }
            Order::Explain => {
                let all: Vec<_> = self.sessions.borrow().values().map(|it| it.explain()).collect();
                panic!("node {} is stuck:\n{}", std::process::id(), all.join("\n"));
            }
            Order::Quit => return false,
        }
        true
    }

    fn start(&mut self, terms: Meeting) {
        let (id, course) = (terms.id, self.course.clone());
        let session = Rc::new(Session::new(terms, self.worker.handle()));
        self.sessions.borrow_mut().insert(id, session.clone());
        let all = self.sessions.clone();
        let advance =
            move || course.enter(all.borrow().values().map(|it| it.phase.get()).min().unwrap());
        self.tasks.push((id, Box::pin(session.run(advance))));
    }
}
