//! Sends 8-byte messages over the direct path, between two endpoints of one process.
//! `contrib/real/instructions.sh` counts what `measured` costs.

use std::error::Error;

use uct::{
    Access,
    direct::{self, Endpoint, Need, Path, PeerId},
};

const MESSAGES: u32 = 2000;
const BURST: u32 = 200;

/// Sends each message and waits for its completion.
#[inline(never)]
fn measured(sender: &mut Endpoint, peer: PeerId, first: u32) -> Result<(), Box<dyn Error>> {
    for number in first..first + BURST {
        let message = u64::from(number).to_le_bytes();
        sender.send_inline(peer, &message, number).map_err(|why| format!("{why:?}"))?;
        loop {
            if let Some(completion) = sender.poll() {
                completion.result?;
                break;
            }
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let settings = ucs::Settings::from_env()?;
    let offers = direct::query(Need::MSG, &settings)?;
    let offer = offers.iter().find(|offer| offer.path == Path::Direct);
    let device = &offer.ok_or("this host has no EFA; docs/testing.md shows a mock of one")?.device;
    let mut sender = Endpoint::open(device, &settings)?;
    let mut receiver = Endpoint::open(device, &settings)?;
    let peer = sender.add_peer(&receiver.address(), "the receiver")?;
    let inbox = receiver.register(vec![0; 8 * BURST as usize], Access::LOCAL_WRITE)?;

    let mut sum = 0;
    for first in (0..MESSAGES).step_by(BURST as usize) {
        for slot in 0..BURST {
            let start = 8 * slot as usize;
            receiver.receive(inbox, start..start + 8, slot).map_err(|why| format!("{why:?}"))?;
        }
        measured(&mut sender, peer, first)?;
        for _ in 0..BURST {
            let completion = std::iter::repeat_with(|| receiver.poll()).flatten().next();
            let completion = completion.ok_or("no completion")?;
            let bytes = receiver.bytes(inbox).skip(8 * completion.context as usize);
            let (message, _) = bytes.take(completion.result?).read().ok_or("a short message")?;
            sum += u64::from_le_bytes(message);
        }
    }
    if sum != (0..MESSAGES.into()).sum() {
        return Err("the wrong messages arrived".into());
    }
    println!("{MESSAGES} messages");
    Ok(())
}
