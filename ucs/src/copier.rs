//! Choosing a [`Way`] to fill memory that another core has read. The best depends on the processor,
//! and on whether that core shares our last cache. Another can take two to eight times as long.
//!
//! | Processor    | Near core | Far core                                               |
//! |--------------|-----------|--------------------------------------------------------|
//! | Zen to Zen 4 | Vectors   | Streaming: nothing else escapes the wait for each line |
//! | Zen 5        | Vectors   | String: it writes whole lines without fetching them    |
//! | Others       | String    | String                                                 |

use crate::copy::{LONG, Way, ZEN_5, zen_family};

/// A way to fill memory that another core has read, and will read again.
#[derive(Clone, Copy, Debug)]
pub struct Copier(Way);

impl Copier {
    /// It leaves copies below this length to plain stores.
    pub const LONG: usize = LONG;

    /// The best on this processor, for a reader that shares our last cache or is far from it.
    pub fn toward(is_far: bool) -> Self {
        Self(match (zen_family(), is_far) {
            (None, _) | (Some(ZEN_5..), true) => Way::String,
            (Some(_), true) => Way::Streaming,
            (Some(_), false) => Way::Vectors,
        })
    }

    /// Whether it is worth finding out what to tell [`toward`](Self::toward).
    pub fn depends_on_distance() -> bool {
        zen_family().is_some()
    }

    /// Whether its copies fetch each line before they write it.
    pub fn fetches_lines(self) -> bool {
        self.0 == Way::Vectors
    }

    /// Runs `fill`, which copies `len` bytes through spans.
    #[inline(always)]
    pub fn run(self, len: usize, fill: impl FnOnce()) {
        if len >= LONG { self.0.during(fill) } else { fill() }
    }

    /// Runs `fill`, which copies `len` bytes into a buffer of `whole` through spans. Caches would
    /// not keep a huge one, and going past them spares reading it first.
    #[inline(always)]
    pub fn fill_part(whole: usize, len: usize, fill: impl FnOnce()) {
        if whole >= 16 << 20 && len >= 16 << 10 { Way::Streaming.during(fill) } else { fill() }
    }
}
