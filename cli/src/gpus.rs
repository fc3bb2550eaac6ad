//! Which adapters lie nearest to a GPU.

use uct::{
    Found, Medium,
    gpu::{Distance, GpuInfo},
};

/// The usable RDMA devices that no other is nearer than, once for each transport.
pub struct Nearest<'a> {
    /// `None` if sysfs does not tell. Then all count.
    pub distance: Option<Distance>,
    pub found: Vec<&'a Found>,
}

impl<'a> Nearest<'a> {
    pub fn to(gpu: &GpuInfo, all: impl IntoIterator<Item = &'a Found>) -> Self {
        let is_adapter = |it: &&Found| it.usage.is_ok() && it.component.medium() == Medium::Rdma;
        let measure = |it: &Found| gpu.distance(it.place.as_ref()?);
        let mut found: Vec<_> = all.into_iter().filter(is_adapter).collect();
        let distance = found.iter().filter_map(|it| measure(it)).min();
        found.retain(|it| measure(it) == distance);
        Self { distance, found }
    }

    pub fn devices(&self) -> Vec<&'a str> {
        let mut names = Vec::new();
        for found in &self.found {
            if !names.contains(&&*found.device) {
                names.push(&*found.device);
            }
        }
        names
    }
}

impl std::fmt::Display for Nearest<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.distance {
            Some(distance) => write!(f, "{} ({distance})", self.devices().join(", ")),
            None if self.found.is_empty() => f.write_str("none"),
            None => f.write_str("unknown"),
        }
    }
}
