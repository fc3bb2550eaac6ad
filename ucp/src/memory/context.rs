//! A context: the transports and devices that the settings allow, opened once for all workers.

use std::{fmt, sync::Arc};

use ucs::{Clock, Error, Result, Settings, Status};
use uct::{Component, Md, MdAttr, Usage};
use wireup::Rejection;

use super::{cache::Cache, mapping::Regions};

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
    /// The id of the context's one worker, which a simulation must fix to be repeatable.
    /// It is not a stable API.
    #[doc(hidden)]
    pub worker_id: Option<u64>,
}

impl Config {
    /// The built-in transports under `settings`.
    pub fn new(settings: Settings) -> Self {
        Self { settings, transports: uct::components(), clock: Clock::default(), worker_id: None }
    }

    /// The built-in transports under the `UCX_*` settings of this process.
    pub fn from_env() -> Result<Self> {
        Settings::from_env().map(Self::new)
    }
}

/// A transport on a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resource {
    /// The transport, such as `rc_verbs`.
    pub transport: String,
    /// The device, such as `mlx5_0:1`.
    pub device: String,
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.transport, self.device)
    }
}

/// An open resource. Its place in the context's list names it to peers.
pub(crate) struct Domain {
    pub resource: Resource,
    pub md: Arc<dyn Md>,
    pub attr: MdAttr,
    pub medium: uct::Medium,
    pub usage: Usage,
    pub cache: Cache,
}

pub(crate) struct Shared {
    pub id: u64,
    pub settings: Settings,
    pub clock: Clock,
    pub worker_id: Option<u64>,
    pub domains: Vec<Domain>,
    /// What is on this host but not in use, and why.
    pub unused: Vec<Rejection>,
    pub regions: Regions,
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

    /// Opens what `config` allows. If that is nothing, the error says why for each device.
    pub fn new(config: Config) -> Result<Self> {
        let Config { settings, transports, clock, worker_id } = config;
        ucs::log::configure(&settings);
        let survey = uct::fit(uct::survey(&transports, &settings)?);
        let (mut domains, mut unused) = (Vec::new(), Vec::new());
        for found in survey {
            let opened = found.usage.clone().and_then(|usage| Ok((usage, found.open(&settings)?)));
            let resource =
                Resource { transport: found.component.name().into(), device: found.device };
            match opened {
                Ok((usage, md)) => {
                    let (attr, medium) = (md.attr(), found.component.medium());
                    let cache = Cache::new(settings.rcache_max_size.0);
                    domains.push(Domain { resource, md, attr, medium, usage, cache });
                }
                Err(error) => {
                    unused.push(Rejection::new(&resource.transport, &resource.device, error))
                }
            }
        }
        if !domains.iter().any(|domain| domain.usage.contains(Usage::DATA)) {
            let cause = format!("no transport can be used{}", Rejection::list(&unused));
            return Err(Error::new(Status::NoDevice, cause));
        }
        let (id, regions, receivers) = (ucs::random()?, Regions::default(), Arc::default());
        Ok(Self(Arc::new(Shared {
            id,
            settings,
            clock,
            worker_id,
            domains,
            unused,
            regions,
            receivers,
        })))
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// The resources that it has opened.
    pub fn resources(&self) -> impl Iterator<Item = &Resource> {
        self.0.domains.iter().map(|domain| &domain.resource)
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
