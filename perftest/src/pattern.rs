//! The bytes that `--verify` sends, which differ from message to message and place to place.

use ucs::{Error, Result, SpanMut, Status};

use crate::buffer::Buffer;

const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
/// The pattern is made and compared in blocks that stay in the cache.
const BLOCK: usize = 4096;

/// Bytes `offset..offset + len` of the message `seed`, with `len` at most [`BLOCK`].
fn generate(seed: u64, offset: usize, len: usize, room: &mut [[u8; 8]; BLOCK / 8 + 1]) -> &[u8] {
    let seed = (seed + 1).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let mut word = (seed ^ seed >> 32).wrapping_add(STEP.wrapping_mul(offset as u64 / 8));
    for bytes in &mut room[..(offset % 8 + len).div_ceil(8)] {
        *bytes = word.to_le_bytes();
        word = word.wrapping_add(STEP);
    }
    &room.as_flattened()[offset % 8..][..len]
}

/// Writes the first `len` bytes of the message `seed` to `slot`.
pub fn fill(buffer: &Buffer, slot: usize, len: usize, seed: u64) -> Result<()> {
    let (mut offset, mut room) = (0, [[0; 8]; _]);
    for (_, mut piece) in buffer.pieces(slot) {
        while let count @ 1.. = piece.len().min(len - offset).min(BLOCK) {
            piece = piece.put(generate(seed, offset, count, &mut room).into());
            offset += count;
        }
    }
    buffer.upload(buffer.extent(slot))
}

/// Fails unless `slot` starts with `len` bytes of the message `seed`.
pub fn check(buffer: &Buffer, slot: usize, len: usize, seed: u64) -> Result<()> {
    buffer.download(buffer.extent(slot))?;
    let (mut offset, mut room, mut found) = (0, [[0; 8]; _], [0; BLOCK]);
    for (mut piece, _) in buffer.pieces(slot) {
        while let count @ 1.. = SpanMut::from(&mut found[..]).copy_from(piece.take(len - offset)) {
            let expected = generate(seed, offset, count, &mut room);
            if found[..count] != *expected {
                let at = expected.iter().zip(found).take_while(|&(&a, b)| a == b).count();
                let what = format!("byte {} of {len}", offset + at);
                return expect(&what, found[at].into(), expected[at].into());
            }
            (offset, piece) = (offset + count, piece.skip(count));
        }
    }
    Ok(())
}

pub fn expect(what: &str, found: u64, expected: u64) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    let cause = format!("verification failed: {what} is {found:#x}, not {expected:#x}");
    Err(Error::new(Status::Protocol, cause))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        args::Flags,
        buffer::{Buffers, Pages},
        params::Params,
    };

    #[test]
    #[allow(unsafe_code)]
    fn every_wrong_byte_is_found_whatever_the_pieces() {
        let params = Params::new(Flags {
            test: Some("tag_lat".into()),
            size: Some(vec![3, 0, 5000, 10]),
            layout: Some("iov,contig".into()),
            stride: Some(6000),
            ..Flags::default()
        });
        let allocate = |len| Pages::new(len).map(|pages| (pages.start(), Box::new(pages) as _));
        // SAFETY: the pages have the length asked for, and no worker is involved.
        let buffers = unsafe { Buffers::new(&params.unwrap(), allocate) }.unwrap();
        fill(&buffers.local, 0, 5013, 7).unwrap();
        let sent: Vec<u8> = buffers.local.pieces(0).flat_map(|(piece, _)| piece.to_vec()).collect();
        let arrives = |bytes: &[u8], seed| {
            buffers.exposed.span_mut(0).put(bytes.into());
            check(&buffers.exposed, 0, 5013, seed)
        };
        assert!(arrives(&sent, 7).is_ok() && arrives(&sent, 8).is_err());
        for at in 0..sent.len() {
            let mut bytes = sent.clone();
            bytes[at] ^= 1;
            assert!(arrives(&bytes, 7).unwrap_err().cause().contains(&format!("byte {at} of")));
        }
    }
}
