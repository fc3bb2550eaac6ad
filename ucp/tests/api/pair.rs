//! Two connected workers on one thread.

use ucp::{Context, Done, Endpoint, Request, Worker};

pub struct Pair {
    pub a: Worker,
    pub b: Worker,
    pub to_b: Endpoint,
    pub to_a: Endpoint,
}

impl Pair {
    pub fn new(context: &Context) -> Self {
        let (a, b) = (Worker::new(context).unwrap(), Worker::new(context).unwrap());
        let to_b = a.connect(&b.address().unwrap()).unwrap();
        let to_a = b.connect(&a.address().unwrap()).unwrap();
        let mut pair = Self { a, b, to_b, to_a };
        pair.settle();
        pair
    }

    pub fn step(&mut self) {
        if self.a.progress() + self.b.progress() == 0 {
            std::thread::yield_now();
        }
    }

    pub fn until(&mut self, mut done: impl FnMut(&Self) -> bool) {
        while !done(self) {
            self.step();
        }
    }

    pub fn wait<T, B>(&mut self, mut request: Request<T, B>) -> Done<T, B> {
        self.until(|_| request.is_done());
        request.try_take().unwrap()
    }

    pub fn settle(&mut self) {
        self.wait(self.to_b.flush()).result.unwrap();
        self.wait(self.to_a.flush()).result.unwrap();
    }
}
