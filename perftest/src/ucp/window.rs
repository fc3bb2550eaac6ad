//! Requests in flight, oldest first.

use std::{collections::VecDeque, mem};

use ucp::{Mode, Request};
use ucs::Result;

use super::Piece;

type Poll<'a> = Box<dyn FnMut() -> Option<Result<()>> + 'a>;

/// A test uses only one of the two queues.
pub struct Window<'a, T, M: Mode> {
    common: VecDeque<Request<T, Piece, M>>,
    others: VecDeque<Poll<'a>>,
}

impl<'a, T, M: Mode> Window<'a, T, M> {
    pub fn new() -> Self {
        Self { common: VecDeque::new(), others: VecDeque::new() }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.common.len() + self.others.len()
    }

    /// Keeps `request`, unless it has ended already.
    #[inline(always)]
    pub fn add(&mut self, mut request: Request<T, Piece, M>) -> Result<()> {
        if let Some(done) = request.try_take() {
            return done.result.map(drop);
        }
        self.common.push_back(request);
        Ok(())
    }

    /// Adds any other request unless it has ended, and passes its value to `then` once it has.
    #[inline(always)]
    pub fn add_other<V: 'a, B: 'a>(
        &mut self,
        mut request: Request<V, B, M>,
        then: impl Fn(V) + 'a,
    ) -> Result<()> {
        if let Some(done) = request.try_take() {
            return done.result.map(then);
        }
        self.others.push_back(Box::new(move || Some(request.try_take()?.result.map(&then))));
        Ok(())
    }

    /// Retires the oldest requests until fewer than `limit` are left. False if one is not done.
    #[inline(always)]
    pub fn shrink_below(&mut self, limit: usize) -> Result<bool> {
        while self.common.len() >= limit {
            let Some(done) = self.common[0].try_take() else { return Ok(false) };
            // It has ended, so it needs no dropping, and so no moving.
            mem::forget(self.common.pop_front());
            done.result?;
        }
        if self.others.len() >= limit { self.shrink_others(limit) } else { Ok(true) }
    }

    #[inline(never)]
    fn shrink_others(&mut self, limit: usize) -> Result<bool> {
        while self.others.len() >= limit {
            let Some(result) = self.others[0]() else { return Ok(false) };
            self.others.pop_front();
            result?;
        }
        Ok(true)
    }
}
