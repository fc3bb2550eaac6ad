//! A context: the transports and devices that the settings allow, shared by its workers.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use ucs::{Clock, Error, Result, Settings, Status};
use uct::{Component, Usage, gpu::MemoryKind};
use wireup::Rejection;

use super::{Resource, adapter::Adapter, domains::Domains, gpu::Gpu, regions::Regions};

/// What a [`Context`] is made from.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The settings.
    pub settings: Settings,
    /// The transports from which `UCX_TLS` chooses. Add your own here.
    pub transports: Vec<Arc<dyn Component>>,
    /// With a simulated clock, workers have no async thread and `progress` does its work too.
    /// It is not a stable API.
    #[doc(hidden)]
    pub clock: Clock,
    /// The secret of the context's one worker, which a simulation must fix to be repeatable.
    /// It is not a stable API.
    #[doc(hidden)]
    pub worker_secret: Option<[u8; 16]>,
}

impl Config {
    /// The built-in transports under `settings`.
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            transports: uct::components(),
            clock: Clock::default(),
            worker_secret: None,
        }
    }

    /// The built-in transports under the `UCX_*` settings of this process.
    pub fn from_env() -> Result<Self> {
        Settings::from_env().map(Self::new)
    }
}

pub(crate) struct Shared {
    pub id: u64,
    pub settings: Settings,
    pub clock: Clock,
    pub worker_secret: Option<[u8; 16]>,
    pub domains: Domains,
    /// What is on this host but not in use, and why.
    pub unused: Vec<Rejection>,
    pub regions: Regions,
    /// What runs 64-bit atomics in place of processors, from the first region that has any.
    pub atomics: OnceLock<Option<Arc<Adapter>>>,
    /// The same for regions in GPU memory, which processors cannot reach.
    pub gpu_atomics: OnceLock<Option<Arc<Adapter>>>,
    pub gpu: Arc<Gpu>,
    /// Each worker that has posted receives holds a clone.
    pub receivers: Arc<()>,
}

/// Open devices and mapped memory, shared by workers. Clones refer to the same context.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Shared>);

impl Context {
    /// A context under the `UCX_*` settings of this process.
    pub fn from_env() -> Result<Self> {
        Self::new(Config::from_env()?)
    }

    /// Opens what `config` allows, or of many devices the nearest. If that is nothing, the error says why for each device.
    pub fn new(config: Config) -> Result<Self> {
        let Config { settings, transports, clock, worker_secret } = config;
        ucs::log::configure(&settings);
        let (domains, unused) = Domains::new(uct::survey(&transports, &settings)?, &settings);
        if !domains.iter().any(|(_, domain)| domain.usage.contains(Usage::DATA)) {
            let reasons: Vec<_> = domains.failures().chain(unused).collect();
            let cause = format!("no transport can be used{}", Rejection::list(&reasons));
            return Err(Error::new(Status::NoDevice, cause));
        }
        let (id, regions, receivers) = (ucs::random()?, Regions::default(), Arc::default());
        Ok(Self(Arc::new(Shared {
            id,
            gpu: Arc::new(Gpu::new(&settings)),
            gpu_atomics: OnceLock::new(),
            settings,
            clock,
            worker_secret,
            domains,
            unused,
            regions,
            atomics: OnceLock::new(),
            receivers,
        })))
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// The resources that it has opened.
    pub fn resources(&self) -> impl Iterator<Item = &Resource> {
        self.0.domains.iter().map(|(_, domain)| &domain.resource)
    }

    /// The kinds of memory that its operations take on this host, the host's own first.
    pub fn memory_kinds(&self) -> Vec<MemoryKind> {
        let gpu = &self.0.gpu;
        let kinds = if gpu.allowed.copy { gpu.gpus.kinds() } else { Vec::new() };
        [MemoryKind::Host].into_iter().chain(kinds).collect()
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.0.clock
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.resources()).finish()
    }
}
