//! The rows of the tables: each is a case and its goal.

use crate::{
    case::{
        Case,
        Medium::{self, Rc, Shm, Tcp, Ud, Veth},
        Party::{self, Libfabric, Limit, Sm, Tuned, Ucx},
    },
    goals::Goal::{self, Any, AtLeast, AtMost, NoSlower},
};

const K: usize = 1 << 10;
const M: usize = 1 << 20;
const SIZES: [usize; 13] =
    [0, 8, 64, 256, K, 4 * K, 16 * K, 64 * K, 256 * K, M, 4 * M, 16 * M, 64 * M];
/// For the tables whose runs cost more.
const FEWER_SIZES: [usize; 7] = [8, 256, 4 * K, 64 * K, M, 8 * M, 64 * M];
const UCT_TESTS: &str = "am_lat put_lat add_lat get fadd swap cswap am_bw put_bw get_bw add_mr";
/// Those that UCX has on `tcp`.
const UCT_TESTS_ON_TCP: &str = "am_lat put_lat am_bw put_bw";
const UCP_TESTS: &str = "tag_lat tag_bw tag_lat/c tag_bw/c tag_sync_lat tag_sync_bw ucp_put_lat \
    ucp_put_bw ucp_get ucp_add ucp_fadd ucp_swap ucp_cswap stream_lat stream_bw ucp_am_lat ucp_am_bw";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Table {
    /// The targets for speed
    Targets,
    /// What applications do
    Apps,
    /// Every size
    Sizes,
    /// With every payload written and read
    Touched,
    /// Every test
    Tests,
    /// Cliffs in bandwidth
    Cliffs,
    /// Under MPI
    Mpi,
    /// Many peers, threads and ranks
    Scale,
    /// Encrypted between two network namespaces, against UCX in clear
    Encrypted,
    /// Verbs, on the mock fabric
    Verbs,
}

pub struct Row {
    /// What it shows, where the name of the case does not say.
    pub title: &'static str,
    pub case: Case,
    pub goal: Goal,
}

#[derive(Default)]
struct Rows(Vec<Row>);

impl Rows {
    fn add(
        &mut self,
        title: &'static str,
        tests: &'static str,
        sizes: &[usize],
        on: &[(Medium, Goal)],
    ) {
        for &(medium, goal) in on {
            for test in tests.split_whitespace() {
                let cases = sizes.iter().map(|&size| Case { medium, test, size });
                self.0.extend(cases.map(|case| Row { title, case, goal }));
            }
        }
    }

    fn targets(&mut self) {
        let mut add = |title, tests, sizes: &[usize], shm, tcp| {
            self.add(title, tests, sizes, &[(Shm, shm), (Tcp, tcp)]);
        };
        let level = NoSlower(&[Ucx]);
        add("8 B latency", "tag_lat", &[8], Any(&[(Ucx, 0.87)]), Any(&[(Limit, 1.1)]));
        add("8 B rate", "tag_bw ucp_am_bw", &[8], Any(&[(Ucx, 2.0)]), Any(&[(Ucx, 15.0)]));
        let tcp = Any(&[(Ucx, 5.0)]);
        add("256 B rate", "tag_bw", &[256], Any(&[(Ucx, 1.5)]), tcp);
        add("4 KiB rate", "tag_bw", &[4 * K], Any(&[(Ucx, 1.3)]), tcp);
        let shm = Any(&[(Ucx, 2.5), (Limit, 0.85)]);
        add("Large bandwidth", "tag_bw", &SIZES[7..12], shm, Any(&[(Ucx, 2.5)]));
        let shm = Any(&[(Ucx, 0.5), (Limit, 1.18)]);
        add("1 MiB latency", "tag_lat", &[M], shm, Any(&[(Ucx, 0.5)]));
        add(
            "One-sided latency",
            "ucp_put_lat ucp_get ucp_fadd ucp_swap ucp_cswap",
            &[8],
            level,
            level,
        );
        add("One-sided rate", "ucp_put_bw ucp_add", &[8], level, Any(&[(Ucx, 1.5)]));
        add("Sleep-mode latency", "tag_lat/sleep", &[8], Any(&[(Ucx, 0.8)]), Any(&[(Ucx, 0.8)]));
        let (tests, shm, tcp) =
            ("mpi_bw/openmpi mpi_bw/mpich", Any(&[(Ucx, 1.5)]), Any(&[(Ucx, 3.0)]));
        add("MPI rate", tests, &[8], shm, tcp);
        add("MPI bandwidth", tests, &[M], shm, tcp);
    }

    fn apps(&mut self) {
        let mut add = |title, tests, sizes: &[usize], shm| {
            self.add(title, tests, sizes, &[(Shm, Any(shm)), (Tcp, Any(&[(Tuned, 1.1)]))]);
        };
        add("A call and its answer", "call", &[64], &[(Tuned, 1.2)]);
        add("Messages before their receives", "unexpected", &[64], &[(Tuned, 1.5)]);
        add("A strided datatype", "strided", &[64 * K, 16 * M], &[(Tuned, 1.1)]);
        add("Ping-pong in multi-threaded mode", "multi", &[8], &[(Tuned, 1.2)]);
        add("Synchronous sends", "sync", &[8], &[(Tuned, 1.3)]);
        add("Halo exchange", "halo", &[64], &[(Tuned, 1.3)]);
        add("Halo exchange", "halo", &[4 * K], &[(Tuned, 1.2)]);
        add("Halo exchange", "halo", &[32 * K, 512 * K], &[(Tuned, 1.1)]);
        add("Scattered gets and puts", "gets puts", &[4 * K], &[(Tuned, 1.2)]);
        add("Scattered gets and puts", "gets puts", &[64 * K], &[(Tuned, 1.1)]);
        let level = both(NoSlower(&[Tuned]));
        self.add("All-to-all of eight ranks", "alltoall8", &[4 * K], &level);
        self.add("More busy threads than cores", "crowded one_cpu", &[16 * M], &level);
        self.add("A sender that rarely calls progress", "rare_progress", &[4 * M], &level);
        self.add("A time step of LAMMPS, by atoms", "lammps", &[256, 2 * K], &level);
    }

    fn scale(&mut self) {
        self.add("Latency with 1,000 idle peers", "idle_latency", &[8], &both(AtMost(1.1)));
        let memory = [(Shm, AtMost(32.0 * 1024.0)), (Tcp, AtMost(4.0 * 1024.0))];
        self.add("Resident memory of an idle peer", "idle_memory", &[8], &memory);
        self.add("Start-up to first message", "startup", &[8], &both(AtMost(5e-3)));
        self.add("Two threads over one", "threads", &[8], &[(Shm, AtLeast(1.9))]);
        let faster = both(Any(&[(Ucx, 1.0)]));
        self.add("All-to-all of sixteen ranks", "alltoall16/openmpi", &[4 * K], &faster);
        self.add("Moved during a computation", "overlap", &[16 * M], &both(AtLeast(1.0)));
    }
}

fn both(goal: Goal) -> [(Medium, Goal); 2] {
    Medium::TIMED.map(|medium| (medium, goal))
}

impl Table {
    pub fn columns(self) -> &'static [Party] {
        match self {
            Self::Targets => &[Ucx, Limit],
            Self::Sizes => &[Ucx, Tuned, Libfabric, Limit],
            Self::Touched => &[Tuned, Libfabric],
            Self::Apps | Self::Tests => &[Tuned],
            Self::Mpi => &[Ucx, Sm],
            Self::Cliffs | Self::Scale | Self::Encrypted | Self::Verbs => &[Ucx],
        }
    }

    pub fn rows(self) -> Vec<Row> {
        let (mut rows, fastest) = (Rows::default(), both(NoSlower(&[Tuned, Libfabric])));
        match self {
            Self::Targets => rows.targets(),
            Self::Apps => rows.apps(),
            Self::Sizes => rows.add("", "tag_lat tag_bw", &SIZES, &fastest),
            Self::Touched => rows.add("", "tag_lat/touched tag_bw/touched", &FEWER_SIZES, &fastest),
            Self::Tests => {
                for (medium, uct) in [(Shm, UCT_TESTS), (Tcp, UCT_TESTS_ON_TCP)] {
                    rows.add("", uct, &[8], &[(medium, NoSlower(&[Tuned]))]);
                    rows.add("", UCP_TESTS, &[8], &[(medium, NoSlower(&[Tuned]))]);
                }
            }
            // Its rows are whichever steps turn out worst.
            Self::Cliffs => {}
            Self::Mpi => {
                let (sm, ucx) = ((Shm, NoSlower(&[Ucx, Sm])), (Tcp, NoSlower(&[Ucx])));
                rows.add("", "mpi_lat/openmpi mpi_bw/openmpi", &FEWER_SIZES, &[sm]);
                rows.add("", "mpi_lat/openmpi", &[8], &[ucx]);
                rows.add("", "allreduce/openmpi", &[64], &[sm, ucx]);
                rows.add("", "mpi_lat/mpich", &[8], &both(ucx.1));
            }
            Self::Scale => rows.scale(),
            Self::Encrypted => {
                rows.add("8 B latency", "tag_lat", &[8], &[(Veth, Any(&[(Ucx, 1.1)]))]);
                rows.add("8 B rate", "tag_bw", &[8], &[(Veth, Any(&[(Ucx, 10.0)]))]);
                rows.add("1 MiB bandwidth", "tag_bw", &[M], &[(Veth, Any(&[(Ucx, 1.2)]))]);
            }
            Self::Verbs => {
                let on = |goal| [(Rc, goal), (Ud, goal)];
                rows.add(
                    "Instructions for a message",
                    "instructions",
                    &[8],
                    &on(Any(&[(Ucx, 0.7)])),
                );
                // The first two may be lone messages, which leave at once. The rest share one.
                rows.add("Doorbells for 32 sends", "doorbells", &[8], &on(AtMost(3.0)));
            }
        }
        rows.0
    }
}
