//! The async thread serves an engine exactly when its owner does not.

use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use ucs::{
    Doorbell, Interest,
    engine::{Armed, Driven, Engine, TICK, Watched},
};

const LIMIT: Duration = Duration::from_secs(20);

struct Probe {
    control: Arc<Doorbell>,
    data: Arc<Doorbell>,
    served: mpsc::Sender<&'static str>,
    visits: u32,
}

impl Driven for Probe {
    fn control(&mut self) {
        if self.control.take() {
            self.served.send("control").unwrap();
        }
    }

    fn stand_in(&mut self) -> Armed {
        self.visits += 1;
        if self.data.take() {
            self.served.send("data").unwrap();
        }
        Armed::Yes
    }
}

fn engine() -> (Engine<Probe>, [Arc<Doorbell>; 2], mpsc::Receiver<&'static str>) {
    let watched = Watched::new().unwrap();
    let [control, data] = [(); 2].map(|()| Arc::new(Doorbell::new().unwrap()));
    watched.control.add(&*control, Interest::EPOLLIN, 0).unwrap();
    watched.events.add(&*data, Interest::EPOLLIN, 0).unwrap();
    let (served, reports) = mpsc::channel();
    let probe = Probe { control: control.clone(), data: data.clone(), served, visits: 0 };
    (Engine::new(probe, Some(watched)).unwrap(), [control, data], reports)
}

#[test]
fn an_absent_owner_is_stood_in_for_even_after_ticking_stops() {
    let (engine, [control, data], reports) = engine();
    for pause in [Duration::ZERO, 100 * TICK] {
        std::thread::sleep(pause);
        data.ring();
        assert_eq!(reports.recv_timeout(LIMIT), Ok("data"));
        control.ring();
        assert_eq!(reports.recv_timeout(LIMIT), Ok("control"));
    }
    std::thread::sleep(500 * TICK);
    let visits = engine.enter().unwrap().visits;
    assert!(visits < 100, "an idle engine was visited {visits} times");
}

#[test]
fn control_work_is_done_for_an_owner_that_is_always_inside() {
    let (engine, [control, _], reports) = engine();
    let start = Instant::now();
    control.ring();
    while reports.try_recv() != Ok("control") {
        assert!(start.elapsed() < LIMIT);
        let inside = engine.enter().unwrap();
        inside.note_progress();
        std::thread::sleep(TICK);
    }
}
