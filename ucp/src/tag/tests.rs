use super::*;
use crate::{conn::rig::Rig, request::leaked, wire};

const ANY: Want = Want { tag: 0, mask: 0 };

#[test]
fn messages_match_in_order_whatever_carries_them_and_free_their_budget() {
    let (mut rig, mut tags, mut arrivals, mut receives) =
        (Rig::new(1), Tags::default(), Arrivals::default(), Receives::default());
    let (net, conn) = (&mut rig.net, rig.conn);
    let account = net.conns[conn].account();
    for tag in 1..=6 {
        let rts = Envelope {
            word: tag,
            len: 1 << 20,
            op: tag,
            flags: Envelope::RTS,
            ..Envelope::default()
        };
        match tag % 2 {
            0 => drop(
                tags.on_first((net, &mut arrivals, &mut receives), conn, &rts, Span::EMPTY)
                    .unwrap(),
            ),
            _ => assert_eq!(
                tags.on_whole(net, account, tag, [7; 99][..10 * tag as usize].into()),
                Ok(false)
            ),
        }
    }
    arrivals.on_cancel(net, conn, 4, false);
    for tag in [1, 2, 3, 5, 6] {
        assert_eq!(tags.probe((net, &mut arrivals), ANY, false).unwrap().tag, tag);
        let (request, ticket) = leaked(false);
        match tags.receive((net, &mut arrivals), ANY, ticket, Target::staged(1 << 20)) {
            Matched::Arrival(key, ticket, target) => {
                arrivals.receive(net, &mut receives, key, (ticket, target)).unwrap()
            }
            Matched::Posted(_) => assert_eq!(request.result().get(), [tag, 10 * tag]),
        }
    }
    assert_eq!((net.flow.held(), tags.count_unexpected(&mut arrivals)), (0, 0));
    let answers: Vec<_> = rig.sent().iter().map(|frame| frame.1).collect();
    assert_eq!(answers, [wire::NOTE, wire::RTR, wire::RTR]);
}

#[test]
fn a_receive_completes_in_place_unless_it_is_watched_or_fails() {
    let (Rig { mut net, conn, .. }, mut tags) = (Rig::new(1), Tags::default());
    let account = net.conns[conn].account();
    for (watched, room, is_event) in [(false, 8, false), (true, 8, true), (false, 7, true)] {
        let (request, ticket) = leaked(watched);
        assert!(tags.post(ANY, vec![0_u8; room].leak().into(), || Some(ticket)));
        assert_eq!(tags.on_whole(&mut net, account, 3, [1; 8][..].into()), Ok(true));
        assert_eq!(
            (request.status() == Request::PENDING, net.events.pop().is_some()),
            (is_event, is_event)
        );
        assert_eq!((request.result().get(), request.has_extras()), ([3, 8], room < 8));
    }
}
