//! `--need`: the ways in which this host can give an application what it needs.

use serde_json::{Value, json};
use ucs::{Result, Settings};
use uct::direct::{self, Need, Offer, Path};

use super::Page;

pub fn describe(page: &mut Page, settings: &Settings, need: Need) -> Result<()> {
    let offers = direct::query(need, settings)?;
    page.heading(format_args!("Offers for {}, best first", names(need).join(", ")));
    let listed: Vec<_> = offers.iter().map(|offer| one(page, offer)).collect();
    if !offers.iter().any(|offer| offer.path == Path::Direct) {
        page.line("#\n# No direct offer: that takes an EFA which the settings allow, and needs that it meets.");
    }
    page.member("offers", listed);
    Ok(())
}

fn names(need: Need) -> Vec<String> {
    need.iter_names().map(|(name, _)| name.to_lowercase()).collect()
}

fn one(page: &mut Page, offer: &Offer) -> Value {
    let Offer { transport, device, .. } = offer;
    let path = if offer.path == Path::Direct { "direct" } else { "full" };
    let provides = names(offer.provides);
    let limit = |bytes| (bytes != usize::MAX).then_some(bytes);
    let (max_message, max_rma) = (limit(offer.max_message), limit(offer.max_rma));
    let mut text = provides.join(" ");
    for (what, limit) in [("messages", max_message), ("reads and writes", max_rma)] {
        if let Some(bytes @ 1..) = limit {
            text += &format!("; {what} up to {bytes} bytes");
        }
    }
    page.line(format_args!("# {path:6} {:22} {text}", format!("{transport}/{device}")));
    json!({
        "path": path,
        "transport": transport,
        "device": device,
        "provides": provides,
        "max_message": max_message,
        "max_rma": max_rma,
    })
}
