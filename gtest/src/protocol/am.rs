//! Active messages.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
};

use ucp::{Am, AmId, AmMessage, Endpoint, Handle, Rights, Status};

use super::{
    rma::Exposed,
    site::{LARGE, Site, blank, data, each_protocol, mixed, pair, payload, sizes, status},
};
use crate::harness::{assert_same, edges, pattern, scaled};

cases![
    header_and_payload_arrive_at_every_size,
    every_header_length_arrives,
    the_sender_may_choose_the_protocol,
    handlers_run_in_the_order_sent,
    a_handler_replies_to_a_stranger,
    a_rendezvous_payload_may_be_dropped_or_cut,
    handlers_run_only_in_progress,
    messages_wait_for_their_handler,
    a_fence_holds_a_message_back_until_gets_have_ended,
];

pub const ID: AmId = AmId(7);

/// Keeps the messages with [`ID`] beyond their handler.
#[derive(Clone, Default)]
pub struct Inbox(Rc<RefCell<VecDeque<AmMessage<'static>>>>);

impl Inbox {
    pub fn open(site: &mut Site, at: &Handle) -> Self {
        let inbox = Self::default();
        let queue = inbox.0.clone();
        site.worker(at).on_am(ID, move |_, message| queue.borrow_mut().push_back(message.keep()));
        inbox
    }

    #[track_caller]
    pub fn next(&self, site: &mut Site) -> AmMessage<'static> {
        site.until("an active message", || self.0.borrow_mut().pop_front())
    }

    /// Checks the next message, and tells whether its payload came with it.
    #[track_caller]
    pub fn expect(&self, site: &mut Site, header: &[u8], len: usize) -> bool {
        let message = self.next(site);
        assert_eq!((message.id(), message.data_len()), (ID, len));
        assert_same(message.header(), header, "the header");
        let eager = message.data().map(|data| assert_same(data, &payload(len), "the payload"));
        let (got, room) = site.ok(message.receive(blank(len)));
        assert_same(&room[..got], &payload(len), "the fetched payload");
        eager.is_some()
    }

    fn carries(
        &self,
        site: &mut Site,
        from: &Endpoint,
        how: Am,
        header: usize,
        len: usize,
    ) -> bool {
        let sent = from.am_send(how, &pattern(1, header), data(len));
        let eager = self.expect(site, &pattern(1, header), len);
        site.ok(sent);
        eager
    }
}

fn header_and_payload_arrive_at_every_size() {
    each_protocol(|site, ab, ba| {
        let inbox = Inbox::open(site, ba.handle());
        for len in sizes(ab) {
            for header in [0, 17] {
                inbox.carries(site, ab, ID.into(), header, len);
            }
        }
    });
}

fn every_header_length_arrives() {
    let (mut site, ab, ba) = pair(&[]);
    let inbox = Inbox::open(&mut site, ba.handle());
    for header in edges(sizes(&ab).into_iter().chain([Am::MAX_HEADER]), Am::MAX_HEADER) {
        for (how, len) in [(ID.into(), 0), (ID.into(), 9000), (Am::new(ID).rendezvous(), 100)] {
            inbox.carries(&mut site, &ab, how, header, len);
        }
    }
    let refused = site.wait(ab.am_send(ID, &[0; Am::MAX_HEADER + 1], ""));
    assert!(refused.result.unwrap_err().to_string().contains(&Am::MAX_HEADER.to_string()));
    inbox.carries(&mut site, &ab, ID.into(), 1, 1);
}

fn the_sender_may_choose_the_protocol() {
    let (mut site, ab, ba) = pair(&[]);
    let inbox = Inbox::open(&mut site, ba.handle());
    for len in sizes(&ab).into_iter().skip(1) {
        assert!(inbox.carries(&mut site, &ab, Am::new(ID).eager(), 8, len), "{len} bytes");
        assert!(!inbox.carries(&mut site, &ab, Am::new(ID).rendezvous(), 8, len), "{len} bytes");
    }
}

fn handlers_run_in_the_order_sent() {
    each_protocol(|site, ab, ba| {
        let (inbox, lengths) = (Inbox::open(site, ba.handle()), mixed(ab, scaled(250)));
        let post = |(number, &len): (usize, _)| ab.am_send(ID, &number.to_le_bytes(), data(len));
        let sends: Vec<_> = lengths.iter().enumerate().map(post).collect();
        for (number, len) in lengths.into_iter().enumerate() {
            inbox.expect(site, &number.to_le_bytes(), len);
        }
        site.all_ok(sends);
    });
}

fn a_handler_replies_to_a_stranger() {
    let mut site = Site::new(&[]);
    let (client, server) = (site.add(), site.add());
    site.worker(&server).on_am(AmId(u16::MAX), |_, message| {
        assert_eq!(message.reply().is_some(), !message.header().is_empty());
        if let Some(client) = message.reply() {
            drop(client.am_send(ID, message.header(), data(message.data_len())));
        }
    });
    let inbox = Inbox::open(&mut site, &client);
    let endpoint = client.connect(&server.address().unwrap()).unwrap();
    site.ok(endpoint.am_send(AmId(u16::MAX), &[], "no reply"));
    for len in sizes(&endpoint) {
        let sent = endpoint.am_send(Am::new(AmId(u16::MAX)).with_reply(), b"echo", data(len));
        inbox.expect(&mut site, b"echo", len);
        site.ok(sent);
    }
}

fn a_rendezvous_payload_may_be_dropped_or_cut() {
    each_protocol(|site, ab, ba| {
        let inbox = Inbox::open(site, ba.handle());
        let sends = [(); 2].map(|()| ab.am_send(Am::new(ID).rendezvous(), &[], data(200_000)));
        let (dropped, cut) = (inbox.next(site), inbox.next(site));
        site.linger();
        assert!(sends.iter().all(|sent| !sent.is_done()));
        drop(dropped);
        let done = site.wait(cut.receive(blank(70_001)));
        assert_same(&done.buf, &payload(200_000)[..70_001], "the start of the payload");
        assert_eq!(status(done), Status::Truncated);
        site.all_ok(sends);
    });
}

fn handlers_run_only_in_progress() {
    let (mut site, ab, ba) = pair(&[]);
    let inbox = Inbox::open(&mut site, ba.handle());
    let sends: Vec<_> = (0..100).map(|len| ab.am_send(ID, &[], data(len))).collect();
    std::thread::sleep(10 * ucs::engine::TICK);
    drop((ba.info(), ba.flush(), ba.handle().tag_probe(ucp::Tag(0))));
    assert!(inbox.0.borrow().is_empty());
    (0..100).for_each(|len| _ = inbox.expect(&mut site, &[], len));
    site.all_ok(sends);
}

fn messages_wait_for_their_handler() {
    let (mut site, ab, ba) = pair(&[]);
    let lengths = [8, LARGE, 0, 50_000];
    let mut sends: Vec<_> = lengths.map(|len| ab.am_send(ID, b"early", data(len))).into();
    site.passes(&ab, &ba);
    let inbox = Inbox::open(&mut site, ba.handle());
    sends.push(ab.am_send(ID, b"late", data(9)));
    lengths.into_iter().for_each(|len| _ = inbox.expect(&mut site, b"early", len));
    inbox.expect(&mut site, b"late", 9);
    site.all_ok(sends);
}

fn a_fence_holds_a_message_back_until_gets_have_ended() {
    let (mut site, ab, ba) = pair(&[]);
    for region in Exposed::both(ba.handle(), LARGE, Rights::all()) {
        let (remote, region) = (region.import(&ab), Rc::new(region));
        region.write(0, &payload(LARGE));
        let (owned, is_done) = (Rc::clone(&region), Rc::new(Cell::new(false)));
        let said = Rc::clone(&is_done);
        site.worker(ba.handle()).on_am(ID, move |_, _| {
            owned.write(0, &vec![0; LARGE]);
            said.set(true);
        });
        let gets = [(); 4].map(|()| remote.get(0, blank(LARGE)));
        ab.handle().fence();
        site.ok(ab.am_send(ID, b"done", ""));
        site.until("the message", || is_done.get().then_some(()));
        for get in gets {
            assert_same(&site.ok(get).1, &payload(LARGE), "what was there before the message");
        }
    }
}
