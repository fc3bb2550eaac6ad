//! What the name of a variable means: a setting, one that only UCX has, or a slip.

use super::{Setting, Settings};

pub(super) enum Meaning {
    Setting(Spelling),
    /// A setting of UCX that means nothing here.
    Foreign,
    /// Something that build scripts and module systems keep under the same prefix.
    Unrelated,
    Unknown,
}

/// One name of a setting.
#[derive(Clone, Copy)]
pub(super) struct Spelling {
    pub setting: &'static Setting,
    /// The highest wins within one source.
    pub rank: usize,
    /// The one transport for which it sets a setting that several share.
    pub only: Option<&'static str>,
}

/// The prefixes that a setting may have, weakest first; its own among them; and what follows them.
/// As in UCX, the more particular name wins. `dc` is not RC, which only stands in for it.
const SYNONYMS: &[(&str, &str, &str)] = &[
    (
        "DC_ DC_MLX5_ IB_ RC_ RC_MLX5_ RC_VERBS_ UD_ UD_MLX5_ UD_VERBS_ SRD_",
        "IB_",
        "SL TRAFFIC_CLASS PKEY PATH_MTU IS_GLOBAL NUM_PATHS",
    ),
    (
        "DC_ DC_MLX5_ RC_ RC_MLX5_ RC_VERBS_",
        "RC_",
        "TIMEOUT RETRY_COUNT RNR_TIMEOUT RNR_RETRY_COUNT MAX_NUM_EPS",
    ),
    ("UD_ UD_MLX5_ UD_VERBS_", "UD_", "TIMEOUT"),
];

/// Earlier names, and those that replaced them.
const OLDER: &[(&str, &str)] =
    &[("MAX_RNDV_LANES", "MAX_RNDV_RAILS"), ("IB_RCACHE_MAX_SIZE", "RCACHE_MAX_SIZE")];

/// The transports that the settings with each prefix are for.
const OWNERS: &[(&str, &[&str])] = &[
    ("IB_", &["rc_verbs", "ud_verbs", "srd"]),
    ("RC_", &["rc_verbs"]),
    ("DC_", &["rc_verbs"]),
    ("UD_", &["ud_verbs", "srd"]),
    ("SRD_", &["srd"]),
    ("TCP_", &["tcp"]),
];

/// Foreign settings that do more than tune: they decide where traffic goes, or when a peer is
/// dead. Each has the spellings of its default, and what to use instead.
const MISSED: &[(&str, &str, &str)] = &[
    ("TCP_KEEPIDLE", "10 10s 10000000.00us", "UCX_KEEPALIVE_INTERVAL"),
    ("TCP_KEEPINTVL", "2 2s 2000000.00us", "UCX_KEEPALIVE_INTERVAL"),
    ("TCP_KEEPCNT", "", "UCX_TCP_USER_TIMEOUT"),
    ("IB_SUBNET_PREFIX", "", "UCX_NET_DEVICES"),
    ("*_ROCE_SUBNETS", "all", "UCX_NET_DEVICES and UCX_IB_GID_INDEX"),
    ("*_ADDR_TYPE", "ib_local eth", "UCX_IB_IS_GLOBAL=y"),
    ("*_REVERSE_SL", "", "UCX_IB_SL"),
];

const UNRELATED: &str = "CONFIG_DIR HOME DIR ROOT PATH PREFIX VERSION VER INSTALL* INC* LIB* BIN* \
    SRC* BUILD* CFLAGS LDFLAGS";

/// The settings of UCX 1.13 to 1.22 that belong to no transport of ours. `*` is any text.
const FOREIGN: &str = "ACC_DEVICES ADAPTIVE_PROGRESS ADDRESS_* ALLOC ALLOC_PRIO ASYNC_MAX_EVENTS \
    ASYNC_SIGNO BCOPY_BW BCOPY_THRESH BUILTIN_MEMCPY_* CM_* CMA_* CONNECT_ALL_TO_ALL \
    CUDA_* DC_* DEBUG_SIGNO DISTANCE_* DYNAMIC_TL_* ERROR_MAIL_* ERROR_SIGNALS EXTRA_OP_ATTR_FLAGS \
    FAILURE FENCE_MODE FLUSH_WORKER_EPS GAUDI_* GDB_COMMAND GDR_COPY_* GGA_* GVA_* HANDLE_ERRORS \
    KEEPALIVE_NUM_EPS KNEM_* LISTENER_BACKLOG LOG_BUFFER LOG_DATA_SIZE LOG_FILE_FILTER \
    LOG_FILE_ROTATE LOG_FILE_SIZE LOG_LEVEL_TRIGGER LOG_PRINT_ENABLE MAX_BCOPY MAX_COMPONENT_MDS \
    MAX_EAGER_LANES MAX_EAGER_RAILS MAX_HCA_PER_GPU MAX_NUM_EPS MAX_PRIORITY_EPS MAX_RMA_LANES \
    MAX_RMA_RAILS MAX_SHORT MAX_WORKER_* MEM_* MEMTRACK_* MEMTYPE_CACHE MEMTYPE_COPY_ENABLE \
    MEMTYPE_REG_* MIN_RMA_CHUNK_SIZE MIN_RNDV_CHUNK_SIZE MODULES MODULE_* MPOOL_FIFO \
    MULTI_LANE_MAX_RATIO MULTI_PATH_RATIO NODE_LOCAL_ID NT_BUFFER_TRANSFER_MIN NUM_PPN \
    PLUGIN_PATH PREFER_OFFLOAD PRINT_TRANSPORT_TABLES PROFILE_* PROTOS PROTO_EMULATION_ENABLE \
    PROTO_ENABLE PROTO_INDIRECT_ID PROTO_INFO_DIR PROTO_OVERHEAD PROTO_REQUEST_RESET RC_GDA_* \
    RCACHE_CHECK_PFN RCACHE_ENABLE RCACHE_MAX_REGIONS RCACHE_MAX_UNRELEASED RCACHE_MEM_PRIO \
    RCACHE_OVERHEAD RCACHE_PURGE_ON_FORK RCACHE_STAT_* RDMA_CM_* RECOVERY_RETRIES REG_NONBLOCK_* \
    RESOLVE_REMOTE_EP_ID RKEY_* RMA_* RNDV_ALIGN_THRESH RNDV_FRAG_* RNDV_MEMTYPE_DIRECT_SIZE \
    RNDV_PERF_DIFF RNDV_PIPELINE_* RNDV_PUT_FORCE_FLUSH RNDV_SEND_NBR_THRESH RNDV_THRESH_FALLBACK \
    ROCM_* RX_MPOOL_SIZES SA_DATA_VERSION SCOPY_* SEG_SIZE SELECT_DISTANCE_MD SELF_* \
    SINGLE_NET_DEVICE SOCKADDR_* STATS_* SYSV_* TCP_CM_* TM_* TOPO_PRIO UGNI_* UNIFIED_MODE \
    USE_MT_MUTEX VFS_* WIREUP_VIA_AM_LANE XPMEM_* ZE_*";

/// Those among them that are sizes, and that UCX checks as soon as a program sets them.
const FOREIGN_SIZES: &str = "BCOPY_THRESH MIN_RMA_CHUNK_SIZE MIN_RNDV_CHUNK_SIZE RNDV_ALIGN_THRESH \
    RNDV_MEMTYPE_DIRECT_SIZE RNDV_PIPELINE_SEND_THRESH RNDV_SEND_NBR_THRESH RNDV_THRESH_FALLBACK \
    SEG_SIZE TM_FORCE_THRESH TM_MAX_BB_SIZE TM_THRESH";

/// The prefixes under which UCX has the settings of the transports that we have too.
const TRANSPORTS: &str =
    "IB_ IB_MLX5_ RC_ RC_VERBS_ RC_MLX5_ UD_ UD_VERBS_ UD_MLX5_ SRD_ TCP_ POSIX_ MM_ SM_";

/// What may follow them.
const OF_TRANSPORTS: &str = "ADDR_TYPE ALLOC AR_ENABLE ASYNC_* BRIDGE_ENABLE BW COMPACT_AV CONN_NB \
    COUNTER_SET_ID CQE_ZIPPING_ENABLE DDP_ENABLE DEVICE_SPECS DEVX* DIRECT_NIC DM_* DV ECE \
    EP_BIND_SRC_ADDR ERROR_HANDLING ETH_* EXP_BACKOFF FAILURE FC_* FENCE FIFO_* FLID_ROUTE \
    FLUSH_MODE FORK_INIT GDA_* GPU_DIRECT_RDMA HOP_LIMIT HUGETLB_MODE INDIRECT_ATOMIC KEEPCNT \
    KEEPIDLE KEEPINTVL LID_PATH_BITS LINGER_TIMEOUT LOG_ACK_REQ_FREQ MAX_* MEM_REG_* MIN_POKE_TIME \
    MMIO_MODE NODELAY NUM_PATHS ODP_* PCI_* PREFER_* PUT_ENABLE RCACHE_* RECV_OVERHEAD REG_* \
    REVERSE_SL ROCE_* RX_* SEG_SIZE SENDV_THRESH SEND_OVERHEAD SHM_MIN_SIZE SMKEY_BLOCK_SIZE \
    SRQ_TOPO SUBNET_PREFIX SYN_CNT TIMER_* TM_* TX_* USE_PROC_LINK XGVMI_UMR_ENABLE";

/// `name` in upper case and without its prefix.
pub(super) fn plain(name: &str) -> String {
    let name = name.trim().to_uppercase();
    name.strip_prefix("UCX_").unwrap_or(&name).into()
}

/// Whether `text` fits a pattern in which `*` is any text.
pub(super) fn fits(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    let after =
        |text| middle.split('*').try_fold(text, |text: &str, it| Some(text.split_once(it)?.1));
    inner.and_then(after).is_some()
}

pub(super) fn meaning(name: &str) -> Meaning {
    let name = plain(name);
    let named = |name: &str| Settings::TABLE.iter().find(|setting| setting.name == name);
    let listed = |list: &str, name: &str| list.split(' ').any(|pattern| fits(pattern, name));
    let synonym = SYNONYMS.iter().find_map(|&(prefixes, own, ends)| {
        prefixes.split(' ').enumerate().find_map(|(rank, prefix)| {
            let end = name.strip_prefix(prefix).filter(|end| listed(ends, end))?;
            let only = (own == "IB_" && prefix != own).then(|| owners(prefix)[0]);
            Some(Spelling { setting: named(&format!("{own}{end}"))?, rank, only })
        })
    });
    let older = OLDER.iter().find(|(older, _)| *older == name);
    let (current, rank) = older.map_or((&name[..], 1), |(_, current)| (current, 0));
    let mut ends = TRANSPORTS.split(' ').filter_map(|prefix| name.strip_prefix(prefix));
    match synonym.or(named(current).map(|setting| Spelling { setting, rank, only: None })) {
        Some(spelling) => Meaning::Setting(spelling),
        None if listed(UNRELATED, &name) => Meaning::Unrelated,
        None if listed(FOREIGN, &name) || ends.any(|end| listed(OF_TRANSPORTS, end)) => {
            Meaning::Foreign
        }
        None => Meaning::Unknown,
    }
}

pub(super) fn is_foreign_size(name: &str) -> bool {
    FOREIGN_SIZES.split(' ').any(|it| it == plain(name))
}

/// The transports that a plain name is for. None means that it is for no transport in particular.
pub(super) fn owners(name: &str) -> &'static [&'static str] {
    OWNERS.iter().find(|(prefix, _)| name.starts_with(prefix)).map_or(&[], |(_, owners)| owners)
}

/// If the user would miss what this value of a foreign setting does, what to use instead.
pub(super) fn replacement(name: &str, value: &str) -> Option<&'static str> {
    let (name, value) = (plain(name), value.to_lowercase());
    let (_, defaults, instead) = MISSED.iter().find(|(pattern, ..)| fits(pattern, &name))?;
    defaults.split(' ').chain(["", "auto"]).all(|default| default != value).then_some(instead)
}

/// The setting that an unknown name was probably meant to be.
pub(super) fn suggest(name: &str) -> Option<String> {
    let name = plain(name);
    let ours = || Settings::TABLE.iter().map(|setting| setting.name);
    let shortened =
        |it: &&str| name.len() > 3 && (it.starts_with(&name) || it.ends_with(&format!("_{name}")));
    let foreign = FOREIGN.split(' ').filter(|it| !it.contains('*'));
    nearest(&name, ours().chain(foreign)).or_else(|| ours().find(shortened)).map(String::from)
}

/// The candidate that is a slip or two of the keyboard away from `word`, whatever its case.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let slips = (word.len() / 4 + 1).min(3);
    let near = candidates.into_iter().filter(|it| it.len().abs_diff(word.len()) <= slips);
    near.map(|it| (strsim::osa_distance(&word, &it.to_lowercase()), it))
        .filter(|&(distance, it)| distance <= slips && distance < it.len().min(word.len()))
        .min_by_key(|&(distance, it)| (distance, it.get(..1) != word.get(..1)))
        .map(|(_, it)| it)
}
