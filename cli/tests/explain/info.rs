//! `rucx info`, and through it the sources of the settings.

use std::{env, fs};

use libtest_mimic::Failed;
use ucs::Settings;

use crate::shell::{CASE, Case};

pub const CASES: &[Case] = &[
    Case {
        name: "each_place_of_ucx_conf_overrides_the_one_before",
        script: r#"mkdir -p prefix/bin prefix/etc/ucx site work
            ln $(readlink rucx) prefix/bin/rucx || cp rucx prefix/bin/rucx
            conf() { dir=$1; shift; printf 'UCX_%s\r\n' "$@" > $dir/ucx.conf; }
            conf prefix/etc/ucx IB_SL=1 IB_GID_INDEX=1
            conf . IB_GID_INDEX=2 IB_TRAFFIC_CLASS=2
            conf site IB_TRAFFIC_CLASS=3 RC_RETRY_COUNT=3
            conf work RC_RETRY_COUNT=4 MAX_RNDV_RAILS=nonsense
            cd work; UCX_CONFIG_DIR=$HOME/site UCX_MAX_RNDV_RAILS=5 ../prefix/bin/rucx info -c
            rm -r ../prefix"#,
        says: &[
            "^UCX_IB_SL=1 *# /*/prefix/etc/ucx/ucx.conf:1$",
            "^UCX_IB_GID_INDEX=2 *_before/ucx.conf:1$",
            "^UCX_IB_TRAFFIC_CLASS=3 */site/ucx.conf:1$",
            "^UCX_RC_RETRY_COUNT=4 *# ./ucx.conf:1$",
            "^UCX_MAX_RNDV_RAILS=5 *# environment",
            "^UCX_RC_SRQ=y *# default$",
            "!WARN ",
        ],
        ..CASE
    },
    Case {
        name: "its_output_serves_as_a_ucx_conf",
        script: "export UCX_TLS='RC, tcp' UCX_RNDV_THRESH=intra:1.5k UCX_LOG_FILE='a #b'
            ucx_info -c > before; rucx info -c > c; rucx info -f -C > f
            unset UCX_TLS UCX_RNDV_THRESH UCX_LOG_FILE
            for form in c f; do cp $form ucx.conf; ucx_info -c | cmp - before; done; cat before",
        says: &["^UCX_TLS=rc,tcp$", "^UCX_RNDV_THRESH=intra:1536,inter:auto$"],
        ..CASE
    },
    Case {
        name: "bad_settings_end_with_status_2",
        script: "UCX_IB_SL=-1 rucx info -p || echo $?
            head -c 1048576 /dev/zero | tr '\\0' '\\n' > ucx.conf; rucx info -c -F RC_SRQ
            echo >> ucx.conf; rucx info -c",
        status: 2,
        says: &[
            "^rucx: UCX_IB_SL=-1 is not valid; use a whole number from 0 to 15",
            "^2$",
            "^UCX_RC_SRQ=y",
            "ucx.conf is larger than 1 MiB",
        ],
        ..CASE
    },
    Case {
        name: "a_job_script_for_ucx_runs_in_silence",
        script: "mock ib; export UCX_MEMTYPE_CACHE=n UCX_RC_MLX5_TM_ENABLE=y UCX_HOME=/opt/ucx
            UCX_TLS=rc_x,sysv,cuda_copy,knem,self UCX_NET_DEVICES=MOCK1 rucx info -p -e -u t -P inter",
        says: &["!WARN", "flags -- posix/memory", "lane[1]:  1:rc_verbs/mock1:1 am rndv$", "!flags*mock0"],
        ..CASE
    },
    Case {
        name: "a_slip_is_warned_of_once_unless_that_is_off",
        script: "UCX_TSL=1 rucx info -p -e -P intra 2>&1 | grep -c 'WARN.*did you mean UCX_TLS'
            UCX_TSL=1 UCX_LOG_FILE=log.%e rucx info -p; cat log.rucx
            UCX_LGO=1 UCX_WARN_UNUSED_ENV_VARS=n rucx info -p",
        says: &["^1$", "WARN  UCX_TSL is not a setting", "!UCX_LGO"],
        ..CASE
    },
    Case {
        name: "an_endpoint_shows_its_protocols_and_the_losers",
        script: "export UCX_RNDV_THRESH=intra:4k,inter:100k UCX_TLS=^ib
            rucx info -e -P intra; UCX_RNDV_SCHEME=am UCX_PROTO_INFO=y rucx info -e -P inter
            rucx info -e -P inter --json | tr -d ' \n'",
        says: &[
            "lane[0]:  0:posix/memory am",
            " 4K..inf: rendezvous",
            "not used: tcp/lo: posix/memory ranks higher",
            "not used: rc_verbs: not in UCX_TLS",
            " 100K..inf: rendezvous pipelined copy",
            "from   102400 bytes: rendezvous",
            "^{\"endpoint\":{\"lanes\":[{\"device\":\"lo\",\"role\":\"am\"*\"from\":102400",
        ],
        ..CASE
    },
    Case {
        name: "a_lane_that_no_protocol_uses_is_not_listed",
        script: "export UCX_TLS=sm UCX_PROTO_INFO=y
            UCX_RNDV_SCHEME=get_zcopy rucx info -e -P intra > read; need grep 'lane.*cma' read
            UCX_RNDV_SCHEME=am rucx info -e -P intra",
        says: &["connected to * over posix/memory (am)$", "not used: cma/memory: large", "!lane[1]"],
        ..CASE
    },
    Case {
        name: "ucx_info_keeps_the_lines_that_scripts_pick",
        isolated: true,
        script: "mock roce port=down,device=1
            UCX_TLS=tcp ucx_info -d | awk '/Transport:/ { t = $3 } /Device:/ { printf \"%s/%s \", t, $3 }'
            echo; ucx_info -vbs -d -t RC_VERBS; ucx_info -pw -u t -n 4; ucx_info -d -t tpc",
        status: 2,
        says: &[
            "^self/memory posix/memory cma/memory tcp/lo rc_verbs/mock0:1 ud_verbs/mock0:1 $",
            "^# Library version: 1.",
            "^#define ENABLE_MT *1$",
            "^# CPU model: ",
            "^# Memory domain: mock0$",
            "^# Cannot use rc_verbs/mock1:1: port mock1:1 is DOWN",
            "^#      resource 3  :  md 3  dev 3  flags -- tcp/lo$",
            "^# *address: * bytes$",
            "^ucx_info: -t tpc is not a transport; did you mean tcp?",
        ],
    },
    Case {
        name: "completions_and_man_pages_cover_the_commands",
        script: "for shell in bash zsh fish; do rucx completions $shell | grep -q ranks; done
            rucx man pages; ls pages; grep -h listen pages/rucx-doctor.1",
        says: &["^rucx.1$", "^rucx-info.1$", "^rucx-perftest.1$", "\\-\\-listen"],
        ..CASE
    },
];

/// `RUCX_WRITE_DOCS=y` brings the page up to date.
pub fn the_settings_page_is_current() -> Result<(), Failed> {
    const MARK: &str = "<!-- From ucs/src/settings/table.rs, by `make docs`. -->\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
    let page = fs::read_to_string(path)?;
    let mut wanted = page.split_once(MARK).ok_or("the page has lost its mark")?.0.to_owned() + MARK;
    wanted += "\n| Setting | Default | Meaning | Values |\n|---|---|---|---|\n";
    for setting in Settings::TABLE {
        let default = if setting.default.is_empty() {
            "empty".into()
        } else {
            format!("`{}`", setting.default)
        };
        wanted += &format!(
            "| `UCX_{}` | {default} | {} | {} |\n",
            setting.name,
            setting.help,
            setting.syntax()
        );
    }
    match page == wanted {
        true => Ok(()),
        false if env::var_os("RUCX_WRITE_DOCS").is_some() => Ok(fs::write(path, wanted)?),
        false => Err("docs/settings.md is out of date: run `make docs`".into()),
    }
}
