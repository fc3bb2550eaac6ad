//! Frames that are too long for the lane on which they have to be sent again.
//!
//! Such a frame becomes a run of bytes, which `PIECE` frames carry in parts of any length:
//!
//! ```text
//! id u8 | length u32 | the frame
//! ```

use crate::wire::{self, Violation};

const PREFIX: usize = 5;
/// No lane takes a longer frame.
const LONGEST: usize = 16 << 20;

pub fn wrap(id: u8, frame: &[u8]) -> Vec<u8> {
    [&[id][..], &(frame.len() as u32).to_le_bytes(), frame].concat()
}

/// The parts that have come of one frame.
#[derive(Default)]
pub struct Pieces(Vec<u8>);

impl Pieces {
    /// Adds a part, and after the last gives the frame's id and bytes.
    pub fn add(&mut self, part: ucs::Span<'_>) -> Result<Option<(u8, Vec<u8>)>, Violation> {
        part.append_to(&mut self.0);
        let Some((&[id, len @ ..], frame)) = self.0.split_first_chunk::<PREFIX>() else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(len) as usize;
        if frame.len() > len || len > LONGEST || id == wire::PIECE || !wire::is_counted(id) {
            return Err("pieces that make no frame");
        }
        Ok((frame.len() == len).then(|| (id, std::mem::take(&mut self.0).split_off(PREFIX))))
    }
}
