//! The configurations on which cases run, and the switches that apply to all of them.

use std::{
    env,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use ucs::Settings;
use uct::{
    Component, Medium,
    gpu::MemoryKind::{self, Cuda, CudaManaged, Host},
};

use super::{netns, skip};

pub struct Config {
    pub name: &'static str,
    /// The name of the configuration that differs from this one only in having host buffers, or in
    /// leaving loopback in clear.
    pub base: &'static str,
    /// The transport under test.
    pub transport: &'static str,
    /// `UCX_TLS` for the protocol layer.
    pub tls: &'static str,
    /// The mock's profile, for a verbs transport.
    pub profile: Option<&'static str>,
    /// The mock's faults.
    pub faults: &'static str,
    settings: &'static [(&'static str, &'static str)],
    /// The profile is that of a vendor's adapter.
    pub vendor: bool,
    /// Where the buffers lie that cases send from, and those that they receive into.
    pub kinds: [MemoryKind; 2],
    /// The faults of the mock GPU driver.
    pub gpu_faults: &'static str,
}

const fn host(name: &'static str, transport: &'static str, tls: &'static str) -> Config {
    Config {
        name,
        base: name,
        transport,
        tls,
        profile: None,
        faults: "",
        settings: &[],
        vendor: false,
        kinds: [Host; 2],
        gpu_faults: "",
    }
}

const fn named(base: Config, name: &'static str) -> Config {
    Config { name, base: name, ..base }
}

const fn gpu(base: Config, name: &'static str, kinds: [MemoryKind; 2]) -> Config {
    Config { name, kinds, ..base }
}

const fn vendor(base: Config, name: &'static str, profile: &'static str) -> Config {
    Config { profile: Some(profile), vendor: true, ..named(base, name) }
}

const POSIX: Config = host("posix", "posix", "posix");
const IPC: Config = Config { tls: "posix,cuda", ..POSIX };
// By default, copies through `posix` carry even the largest messages.
const CMA: Config =
    Config { settings: &[("RNDV_SCHEME", "get_zcopy")], ..host("cma", "cma", "posix,cma") };
const TCP: Config = host("tcp", "tcp", "tcp");
const RC: Config = Config { profile: Some("roce"), ..host("rc_verbs", "rc_verbs", "rc_verbs,tcp") };
const UD: Config = Config { profile: Some("roce"), ..host("ud_verbs", "ud_verbs", "ud_verbs") };
const SRD: Config = Config { profile: Some("efa"), ..host("srd", "srd", "srd") };
const SRD_REORDER: Config = Config { faults: "reorder=0.5,seed=7", ..named(SRD, "srd_reorder") };
const SRD_GEN1: Config = Config { profile: Some("efa-gen1"), ..named(SRD, "srd_gen1") };

/// The configurations with GPU buffers on which `make test` runs the most.
const PLAIN_GPUS: [&str; 4] = ["posix_cuda", "tcp_cuda", "rc_verbs_cuda", "srd_cuda"];

pub(super) const ALL: &[Config] = &[
    host("self", "self", "self"),
    POSIX,
    CMA,
    TCP,
    Config { name: "tcp_tls", settings: &[("TCP_ENCRYPT", "y")], ..TCP },
    host("tcp_ipv6", "tcp", "tcp"),
    RC,
    Config { settings: &[("RC_SRQ", "n")], ..named(RC, "rc_verbs_no_srq") },
    Config { profile: Some("ib"), ..named(RC, "rc_verbs_ib") },
    Config { profile: Some("rc-only"), ..named(RC, "rc_verbs_rc_only") },
    UD,
    Config { faults: "loss=0.05,seed=7", ..named(UD, "ud_verbs_loss") },
    SRD,
    SRD_REORDER,
    SRD_GEN1,
    vendor(RC, "rc_verbs_mlx5_ib", "mlx5-ib"),
    vendor(RC, "rc_verbs_mlx5_roce", "mlx5-roce"),
    vendor(RC, "rc_verbs_mlx5_bond", "mlx5-roce-bond"),
    vendor(RC, "rc_verbs_bnxt", "bnxt"),
    vendor(RC, "rc_verbs_irdma", "irdma"),
    vendor(UD, "ud_verbs_mlx5_ib", "mlx5-ib"),
    vendor(UD, "ud_verbs_mlx5_roce", "mlx5-roce"),
    vendor(UD, "ud_verbs_mlx5_bond", "mlx5-roce-bond"),
    vendor(UD, "ud_verbs_bnxt", "bnxt"),
    vendor(UD, "ud_verbs_irdma", "irdma"),
    vendor(UD, "ud_verbs_p5", "efa-p5"),
    vendor(SRD, "srd_p5", "efa-p5"),
    gpu(IPC, "posix_cuda", [Cuda; 2]),
    // A list without `cuda` allows no IPC, so the lanes carry these although the peers are local.
    gpu(TCP, "tcp_cuda", [Cuda; 2]),
    gpu(RC, "rc_verbs_cuda", [Cuda; 2]),
    gpu(SRD, "srd_cuda", [Cuda; 2]),
    gpu(POSIX, "posix_cuda_staged", [Cuda; 2]),
    Config { gpu_faults: "dmabuf=none", ..gpu(RC, "rc_verbs_cuda_staged", [Cuda; 2]) },
    gpu(IPC, "posix_managed", [CudaManaged; 2]),
    gpu(IPC, "posix_to_host", [Cuda, Host]),
    gpu(IPC, "posix_from_host", [Host, Cuda]),
    gpu(RC, "rc_verbs_managed", [CudaManaged; 2]),
    gpu(RC, "rc_verbs_to_host", [Cuda, Host]),
    gpu(RC, "rc_verbs_from_host", [Host, Cuda]),
    gpu(host("self", "self", "self,cuda"), "self_cuda", [Cuda; 2]),
    gpu(CMA, "cma_cuda", [Cuda; 2]),
    gpu(Config { tls: "tcp,cuda", ..TCP }, "tcp_cuda_ipc", [Cuda; 2]),
    gpu(Config { tls: "rc_verbs,tcp,cuda", ..RC }, "rc_verbs_cuda_ipc", [Cuda; 2]),
    gpu(Config { tls: "srd,cuda", ..SRD }, "srd_cuda_ipc", [Cuda; 2]),
    gpu(UD, "ud_verbs_cuda", [Cuda; 2]),
    gpu(SRD_REORDER, "srd_reorder_cuda", [Cuda; 2]),
    gpu(SRD_GEN1, "srd_gen1_cuda", [Cuda; 2]),
    gpu(vendor(RC, "rc_verbs_mlx5_ib", "mlx5-ib"), "rc_verbs_mlx5_ib_cuda", [Cuda; 2]),
];

static CHOSEN: OnceLock<&Config> = OnceLock::new();

pub(super) fn choose(config: &'static Config) {
    CHOSEN.get_or_init(|| config);
}

/// The configuration of the running case.
pub fn config() -> &'static Config {
    CHOSEN.get().expect("only a case has a configuration")
}

pub(super) fn real_verbs() -> bool {
    env::var("GTEST_VERBS").is_ok_and(|value| value == "real") || lossy_link() || real_gpu()
}

/// Whether the list in `GTEST_GPU` has this word.
fn gpu_switch(word: &str) -> bool {
    env::var("GTEST_GPU").is_ok_and(|list| list.split(',').any(|it| it == word))
}

/// Whether to run only the configurations with GPU buffers, on the host's own driver and adapters.
fn real_gpu() -> bool {
    gpu_switch("real")
}

/// Whether to run only those configurations, with the cases that `make test` leaves out on them.
fn whole_gpus() -> bool {
    gpu_switch("whole")
}

/// Whether the devices are real, and the link between the first two loses packets.
fn lossy_link() -> bool {
    env::var("GTEST_VERBS").is_ok_and(|value| value == "lossy")
}

/// Whether to run only the vendors' profiles, with the cases that `make test` leaves out on them.
fn whole_vendors() -> bool {
    env::var("GTEST_VENDORS").is_ok_and(|value| value == "whole")
}

pub(super) fn under_valgrind() -> bool {
    env::var("GTEST_VALGRIND").is_ok_and(|value| value == "y")
}

/// Whether cases that have a long form should run it.
pub fn full_scale() -> bool {
    env::var("GTEST_SCALE").is_ok_and(|value| value == "full")
}

/// Whether to expect everything to take many times longer.
pub fn is_slow() -> bool {
    real_verbs() || under_valgrind()
}

/// A number of repetitions, cut down where everything is slow.
pub fn scaled(count: usize) -> usize {
    match () {
        () if full_scale() => count,
        () if is_slow() => count.div_ceil(10),
        () if config().is_hurried() => count.div_ceil(5),
        () => count,
    }
}

impl Config {
    /// Real devices have neither the mock's faults nor a choice of model.
    pub(super) fn applies(&self) -> bool {
        let only_gpus = real_gpu() || whole_gpus();
        let only_hosts = whole_vendors() || (real_verbs() && !real_gpu());
        if (only_hosts && self.has_gpu()) || (only_gpus && !self.has_gpu()) {
            return false;
        }
        if lossy_link() {
            return self.faults.starts_with("loss");
        }
        if whole_vendors() && !self.vendor {
            return false;
        }
        !real_verbs()
            || (self.faults.is_empty()
                && self.gpu_faults.is_empty()
                && !self.vendor
                && !matches!(self.profile, Some("efa-gen1" | "ib" | "rc-only")))
    }

    /// Whether it runs only the protocol cases that depend most on the device.
    pub fn is_sampled(&self) -> bool {
        match self.has_gpu() {
            true => !self.is_plain_gpu() && !whole_gpus(),
            false => self.vendor && !whole_vendors(),
        }
    }

    /// Whether it has GPU buffers, and saves time as `make test` does with those.
    pub fn is_hurried(&self) -> bool {
        self.has_gpu() && !whole_gpus()
    }

    /// Whether any of its buffers lie on a GPU.
    pub fn has_gpu(&self) -> bool {
        self.kinds != [Host; 2]
    }

    /// Whether local peers may map each other's GPU memory.
    pub fn has_ipc(&self) -> bool {
        self.tls.contains("cuda")
    }

    pub fn has_mock_gpu(&self) -> bool {
        self.has_gpu() && !real_gpu()
    }

    /// What the mock driver is given: the least that CUDA promises of copies, this one's faults,
    /// and `more`.
    pub fn all_gpu_faults(&self, more: &str) -> String {
        format!("sync=late,pageable=late,{},{more}", self.gpu_faults)
    }

    /// Whether it is the first with device buffers on `posix`, `tcp`, `rc_verbs` or `srd`.
    pub fn is_plain_gpu(&self) -> bool {
        PLAIN_GPUS.contains(&self.name)
    }

    /// Whether the mock's ports are on Ethernet.
    pub fn is_roce(&self) -> bool {
        self.profile.is_some() && !self.is_efa() && !self.is_infiniband()
    }

    pub fn is_efa(&self) -> bool {
        self.profile.is_some_and(|name| name.starts_with("efa"))
    }

    /// Whether the mock's ports are on InfiniBand.
    pub fn is_infiniband(&self) -> bool {
        matches!(self.profile, Some("ib" | "mlx5-ib"))
    }

    pub fn is_mock(&self) -> bool {
        self.profile.is_some() && !real_verbs()
    }

    /// Whether something else answers for a process that is stopped.
    pub fn host_answers(&self) -> bool {
        self.profile.is_none() || (self.transport == "rc_verbs" && real_verbs())
    }

    /// Gives the case a network of its own where it can, so that no stale port is a stranger's.
    pub(super) fn isolate(&self) {
        if self.name == "tcp_ipv6" {
            netns::enter().and_then(|()| netns::only_ipv6()).unwrap_or_else(|why| skip(why));
        } else if self.is_mock() || (self.profile.is_none() && !real_gpu()) {
            let _loopback_serves_otherwise = netns::enter();
        }
    }

    pub fn component(&self) -> Arc<dyn Component> {
        let found = uct::components().into_iter().find(|it| it.name() == self.transport);
        found.unwrap_or_else(|| panic!("there is no transport {}", self.transport))
    }

    /// The devices that a case may use. Of the host's network interfaces, that is only loopback.
    pub fn devices(&self) -> Vec<String> {
        let component = self.component();
        let found = component.devices(&Settings::default());
        let usable = found.iter().flatten().filter(|device| device.fault.is_none());
        let mut names: Vec<_> = usable.map(|device| device.name.clone()).collect();
        names.retain(|name| component.medium() != Medium::Socket || name == "lo");
        if names.is_empty() {
            let why = format!("{} has no usable device: {found:?}", self.transport);
            assert!(!self.is_mock(), "{why}");
            skip(why);
        }
        names
    }

    /// The device for the next worker. Traffic within one device never meets a lossy link, so
    /// there the first two take turns, and a peer process starts with the other.
    pub fn device(&self) -> String {
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        let turn = CALLS.fetch_add(1, Relaxed) + usize::from(env::var_os("GTEST_ROLE").is_some());
        self.devices().swap_remove(if lossy_link() { turn % 2 } else { 0 })
    }

    /// The settings for one device of the transport, with `extra` on top.
    pub fn settings(&self, extra: &[(&str, &str)]) -> Settings {
        let mut devices = String::from("lo");
        if self.profile.is_some() {
            devices = format!("lo,{}", self.device());
        }
        let mut settings = Settings::from_env().unwrap();
        let own = [("TLS", self.tls), ("NET_DEVICES", &devices)];
        for (name, value) in own.iter().chain(self.settings).chain(extra) {
            settings.set(name, value).unwrap();
        }
        ucs::log::configure(&settings);
        settings
    }

    /// Settings under which a silent peer counts as dead within seconds.
    pub fn impatient(&self) -> [(&'static str, &'static str); 3] {
        let silence = if is_slow() { "10s" } else { "2s" };
        [("UD_TIMEOUT", silence), ("KEEPALIVE_INTERVAL", "1s"), ("RC_TIMEOUT", "200ms")]
    }
}
