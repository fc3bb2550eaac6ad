//! Requests in flight, oldest first.

use std::collections::VecDeque;

use ucp::{Mode, Request};
use ucs::Result;

use super::Piece;

type Poll<'a> = Box<dyn FnMut() -> Option<Result<()>> + 'a>;

/// The common kind of request is kept as it is, and any other behind a closure.
enum Flight<'a, T, M: Mode> {
    Common(Request<T, Piece, M>),
    Other(Poll<'a>),
}

pub struct Window<'a, T, M: Mode>(VecDeque<Flight<'a, T, M>>);

impl<'a, T, M: Mode> Window<'a, T, M> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Keeps `request`, unless it has ended already.
    #[inline(always)]
    pub fn add(&mut self, mut request: Request<T, Piece, M>) -> Result<()> {
        if let Some(done) = request.try_take() {
            return done.result.map(drop);
        }
        self.0.push_back(Flight::Common(request));
        Ok(())
    }

    /// Like [`add`](Self::add), for any request. `then` gets what it yields.
    #[inline(always)]
    pub fn add_other<V: 'a, B: 'a>(
        &mut self,
        mut request: Request<V, B, M>,
        then: impl Fn(V) + 'a,
    ) -> Result<()> {
        if let Some(done) = request.try_take() {
            return done.result.map(then);
        }
        let poll = move || Some(request.try_take()?.result.map(&then));
        self.0.push_back(Flight::Other(Box::new(poll)));
        Ok(())
    }

    /// Takes out what has ended, until fewer than `limit` are left. False if too few have ended.
    #[inline(always)]
    pub fn shrink_below(&mut self, limit: usize) -> Result<bool> {
        while self.0.len() >= limit {
            let result = match &mut self.0[0] {
                Flight::Common(request) => request.try_take().map(|done| done.result.map(drop)),
                Flight::Other(poll) => poll(),
            };
            let Some(result) = result else { return Ok(false) };
            self.0.pop_front();
            result?;
        }
        Ok(true)
    }
}
