//! Good and bad settings, with their messages.

use proptest::prelude::*;

use super::*;

fn row(name: &str) -> &'static Setting {
    Settings::TABLE.iter().find(|setting| setting.name == name).unwrap()
}

fn environment(variables: &[(&str, &str)], prefix: &str) -> Vec<Entry> {
    let all: Vec<_> = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    super::variables(&all, prefix)
}

fn conf(bytes: &[u8]) -> Vec<Entry> {
    let mut warnings = vec![];
    let entries = file::parse(Path::new("ucx.conf"), bytes, &mut warnings);
    assert!(warnings.is_empty(), "{warnings:?}");
    entries
}

#[test]
fn every_way_to_type_a_value_gives_its_clean_form() {
    let table: &[(&str, &str, &[&str])] = &[
        (
            "TLS",
            "rc,sm",
            &["RC,SM", " rc, sm ", "'rc,sm'", "“rc,sm”", "rc,sm,", "rc sm", "\"rc\",\"sm\""],
        ),
        ("TLS", "^rc,ud", &["^rc,^ud", "^ rc, ud"]),
        ("TLS", "\\rc_verbs,tcp:aux", &["\\rc_verbs, TCP : AUX"]),
        ("TLS", "all", &["", "ALL", "auto", "all,", ",", ",auto", "auto, ;", ", ,"]),
        ("NET_DEVICES", "mlx5_0:1,enP1s0", &["mlx5_0 : 1; enP1s0"]),
        ("NET_DEVICES", "lo,mlx5_9:1,mlx5_10:1,e[1-0]", &["lo,mlx5_[9-10]:1,e[1-0]"]),
        ("RC_RNR_RETRY_COUNT", "7", &["inf"]),
        ("TCP_AF_PRIO", "inet6,inet", &["INET6, inet"]),
        ("SHM_DEVICES", "", &["\"\""]),
        ("RNDV_THRESH", "1K", &["1024", "1KiB", "1kb", "1 k", "0x400", "1024B", "1024.0", "1K,"]),
        ("RNDV_THRESH", "1536M", &["1.5G", "1.5 GiB"]),
        ("RNDV_THRESH", "1000000", &["1e6", "+1000000"]),
        ("RNDV_THRESH", "inf", &["INF", "18446744073709551615"]),
        ("RNDV_THRESH", "auto", &["", "Auto", "intra:auto,inter:auto"]),
        ("RNDV_THRESH", "intra:8K,inter:auto", &["INTRA: 8192"]),
        ("RNDV_THRESH", "intra:1M,inter:4K", &["4k, intra:1m"]),
        ("ZCOPY_THRESH", "9007199254740993", &[]),
        ("RNDV_SCHEME", "get_zcopy", &["GET_ZCOPY", "get-zcopy", "get_ppln"]),
        ("MAX_RNDV_RAILS", "2", &["auto", " 02 "]),
        ("IB_GID_INDEX", "3", &["'3'", "0x3", "3\r"]),
        ("IB_TRAFFIC_CLASS", "106", &["0x6A"]),
        ("IB_PKEY", "0x8001", &["0X8001", "8001"]),
        ("RC_TIMEOUT", "1s", &["1", "1000000.00us", "1e3ms", "1 sec", "auto"]),
        ("KEEPALIVE_INTERVAL", "90s", &["1.5m", "1.5 min"]),
        ("KEEPALIVE_INTERVAL", "inf", &["Inf"]),
        ("TCP_PORT_RANGE", "50000-50010", &["50000 - 50010", "50000:50010", "50000..50010"]),
        ("LOG_LEVEL", "debug", &["DEBUG", "trace", "data", "TRACE_DATA"]),
        ("LOG_FILE", "/tmp/My Logs/%p", &["\"/tmp/My Logs/%p\""]),
        ("PROTO_INFO", "y", &["Yes", "on", "1", "used", "*tag*"]),
        ("WARN_UNUSED_ENV_VARS", "n", &["NO", "off", "0", "false"]),
    ];
    for &(name, clean, forms) in table {
        for form in forms.iter().chain([&clean]) {
            let mut settings = Settings::default();
            settings.set(name, form).unwrap();
            assert_eq!(row(name).value(&settings), clean, "{name}={form}");
            assert_eq!(settings.unheeded().count(), 0, "{name}={form}");
        }
    }
    for setting in Settings::TABLE {
        assert_eq!(setting.value(&Settings::default()), setting.default);
    }
}

#[test]
fn a_value_that_ucx_takes_gives_way_to_the_nearest() {
    for (name, value, nearest) in [
        ("TLS", "rc,ud,sm,^cuda_ipc", "rc,ud,sm"),
        ("TLS", "^all", "all"),
        ("RNDV_THRESH", "-1", "inf"),
        ("RNDV_THRESH", "16777216T", "inf"),
        ("RNDV_THRESH", "1,024", "24"),
        ("RNDV_THRESH", "inter:8kbit,1M", "intra:1M,inter:8K"),
        ("MAX_RNDV_RAILS", "65", "64"),
        ("MAX_RNDV_RAILS", "1.5", "1"),
        ("RC_RETRY_COUNT", "100", "7"),
        ("RC_RETRY_COUNT", "inf", "7"),
        ("RC_RNR_RETRY_COUNT", "-1", "7"),
        ("IB_SL", "16", "auto"),
        ("IB_GID_INDEX", "-1", "auto"),
        ("IB_GID_INDEX", "3.0", "3"),
        ("RC_TIMEOUT", "1e18", "inf"),
        ("RC_TIMEOUT", "-1s", "1s"),
        ("RC_TIMEOUT", "5msecs", "5ms"),
        ("UD_TIMEOUT", "1ms", "10ms"),
        ("TCP_PORT_RANGE", "60000-70000", "60000-65535"),
    ] {
        let settings = Settings::from_layers(&[vec![by_program(name, value)]]).unwrap();
        assert_eq!(row(name).value(&settings), nearest, "{name}={value}");
        let said: Vec<_> = settings.unheeded().map(Error::cause).collect();
        assert_eq!(said, [format!("UCX_{name}={value} is taken as `{nearest}`")]);
    }
    let mut settings = Settings::default();
    settings.set("NET_DEVICES", "eth[0-99999999999]").unwrap();
    assert_eq!((settings.net_devices.names.len(), settings.unheeded().count()), (4096, 1));
    settings.set("NET_DEVICES", "lo").unwrap();
    assert_eq!(settings.unheeded().count(), 0);
}

#[test]
fn a_bad_value_stops_only_what_needs_it() {
    for (name, stopped) in [
        ("UCX_IB_SL", "rc_verbs ud_verbs srd"),
        ("UCX_UD_SL", "ud_verbs"),
        ("UCX_RC_TIMEOUT", "rc_verbs"),
        ("UCX_TCP_PORT_RANGE", "tcp"),
        ("UCX_RC_MLX5_TIMEOUT", ""),
        ("UCX_LOG_LEVEL", ""),
        ("UCX_TCP_AF_PRIO", ""),
    ] {
        let settings = Settings::from_layers(&[environment(&[(name, "much")], "")]).unwrap();
        let all = ["posix", "tcp", "rc_verbs", "ud_verbs", "srd"].into_iter();
        let refused: Vec<_> = all.filter(|it| settings.refusal(it).is_some()).collect();
        assert_eq!((refused.join(" "), settings.unheeded().count()), (stopped.into(), 1), "{name}");
    }
}

#[test]
fn a_program_may_offer_what_ucx_takes_and_nothing_else() {
    let mut settings = Settings::default();
    for (name, value) in [("MEMTYPE_CACHE", "n"), ("RC_TIMEOUT", "soon"), ("*_THRESH", "3K")] {
        settings.offer(name, value).unwrap();
    }
    assert_eq!(settings.zcopy_thresh, Some(Bytes(3072)));
    for (name, value) in [("BANANA", "1"), ("HOME", "/"), ("", ""), ("LOG_LEVEL", "loud")] {
        assert_eq!(settings.offer(name, value).unwrap_err().status(), Status::InvalidSetting);
    }
}

#[test]
fn a_bad_value_is_refused_with_its_name_and_range() {
    let sizes = ["-0.5K", "1e30", "nan", "1.000"];
    let table: &[(&str, &[&str], &str)] = &[
        ("RNDV_THRESH", &sizes, "use a size from 0 to below 2^64 bytes"),
        ("RNDV_THRESH", &["8Q", "K", "0.5", "near:1K"], "such as 512, 8K"),
        ("RNDV_THRESH", &["atuo"], "did you mean auto?"),
        ("RNDV_SCHEME", &["get_zcpy"], "did you mean get_zcopy?"),
        ("RNDV_SCHEME", &["fast"], "use one of auto, get_zcopy, put_zcopy, am"),
        ("TCP_ENCRYPT", &["nn"], "did you mean no?"),
        ("LOG_LEVEL", &["debgu"], "did you mean debug?"),
        ("MAX_RNDV_RAILS", &["two"], "from 0 to 64"),
        ("IB_SL", &["low"], "from 0 to 15, or auto"),
        ("IB_PKEY", &["32769", "0x10000"], "from 0x0 to 0xffff"),
        ("RC_VERBS_RNR_RETRY_COUNT", &["many"], "from 0 to 7, or inf"),
        ("RC_TIMEOUT", &["5 parsecs"], "from 0s to a year"),
        ("TCP_PORT_RANGE", &["-5", "1-"], "from 0 to 65535"),
        ("TLS", &["UCX_TLS=sm"], "only names to avoid"),
        ("PROTO_INFO", &["maybe"], "use one of y, n"),
    ];
    for &(name, values, remedy) in table {
        for value in values {
            let error = Settings::default().set(name, value).expect_err(value);
            assert_eq!(error.status(), Status::InvalidSetting);
            assert_eq!(error.cause(), format!("UCX_{name}={value} is not valid"));
            assert!(error.remedy().unwrap().contains(remedy), "{error}");
        }
    }
}

#[test]
fn a_name_is_ours_or_ignored_or_gets_its_nearest_match() {
    for (name, expected) in [
        ("UCX_TSL", "UCX_TSL is not a setting; did you mean UCX_TLS?"),
        ("UCX_NET_DEVICE", "did you mean UCX_NET_DEVICES?"),
        ("UCX_IB_GID_IDX", "did you mean UCX_IB_GID_INDEX?"),
        ("UCX_GID_INDEX", "did you mean UCX_IB_GID_INDEX?"),
        ("UCX_RNDV_THRESHOLD", "did you mean UCX_RNDV_THRESH?"),
        ("UCX_MEMTYPE_CAHCE", "did you mean UCX_MEMTYPE_CACHE?"),
        ("UCX_BANANA", "`rucx info -f` lists the settings"),
        ("UCX_MEMTYPE_CACHE", "ignored"),
        ("UCX_CUDA_COPY_BW", "ignored"),
        ("UCX_RC_MLX5_TX_QUEUE_LEN", "ignored"),
        ("UCX_HOME", "nothing"),
        ("ucx_flags", "nothing"),
        ("ucx_ib_sl", "IB_SL"),
        ("UCX_RC_VERBS_SL", "UCX_RC_VERBS_SL"),
        ("UCX_RC_MLX5_RETRY_COUNT", "RC_RETRY_COUNT"),
        ("UCX_MAX_RNDV_LANES", "MAX_RNDV_RAILS"),
    ] {
        let settings = Settings::from_layers(&[environment(&[(name, "1")], "")]).unwrap();
        let outcome = (settings.warnings().first().map(Error::to_string))
            .or(settings.ignored().first().map(|_| "ignored".into()))
            .or(settings.origin.sources.keys().next().map(|name| name.to_string()))
            .or(settings.per_transport().next().map(|(name, ..)| name.into()))
            .unwrap_or("nothing".into());
        assert!(outcome.ends_with(expected), "{name}: {outcome}");
    }
}

#[test]
fn the_strongest_source_wins_and_is_named() {
    let variables = [
        ("UCX_IB_SL", "3"),
        ("ucx_ib_sl", "2"),
        ("UCX_RC_VERBS_SL", "1"),
        ("UCX_RC_VERBS_RETRY_COUNT", "1"),
        ("UCX_RC_RETRY_COUNT", "2"),
        ("UCX_TLS", "sm"),
        ("MPI_UCX_TLS", "tcp"),
    ];
    let file = conf(b"UCX_SRD_SL=99\nUCX_RC_TIMEOUT=2s\nUCX_RC_TIMEOUT=3s");
    let layers = [file, environment(&variables, ""), environment(&variables, "MPI_")];
    let settings = Settings::from_layers(&layers).unwrap();
    let told = |name| format!("{} {}", row(name).value(&settings), row(name).source(&settings));
    assert_eq!(told("IB_SL"), "3 environment (UCX_IB_SL)");
    let levels = ["rc_verbs", "ud_verbs", "srd"].map(|it| settings.of_transport(it).ib_sl);
    assert_eq!((levels, settings.rc_retry_count), ([1, 3, 3].map(Some), 1));
    assert_eq!(told("TLS"), "tcp environment (MPI_UCX_TLS)");
    assert_eq!(told("RC_TIMEOUT"), "3s ucx.conf:3");
    assert_eq!(told("RC_SRQ"), "y default");
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "UCX_TLS=rc,tcp\nUCX_LOG_FILE=a#b\n";
    let expected = Settings::from_layers(&[conf(clean.as_bytes())]).unwrap();
    assert_eq!((expected.tls.to_string(), &expected.log_file[..]), ("rc,tcp".into(), "a#b"));
    let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let forms: [Vec<u8>; _] = [
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into(),
        clean.replace('\n', "\r").into(),
        [b"# caf\xe9\n", clean.as_bytes()].concat(),
        b"[site] for all\nUCX_TLS=\n  rc,tcp\nCPU model=?*\nUCX_LOG_FILE=a#b".into(),
        b"; site\n\n[all]\n\tucx_tls = 'rc, tcp,' # it's fast\nexport UCX_LOG_FILE=\"a#b\" ; x"
            .into(),
        b"TLS: rc,tcp\n[x]\nCPU vendor=Acme*\nUCX_TLS=sm\n[y]\nProduct name=*\nLOG_FILE=a#b".into(),
    ];
    for form in forms {
        let settings = Settings::from_layers(&[conf(&form)]).unwrap();
        assert_eq!(settings, expected, "{}", String::from_utf8_lossy(&form));
        assert!(settings.warnings().is_empty());
    }
}

#[test]
fn a_fault_in_a_file_is_given_with_its_line() {
    let (mut warnings, long) = (vec![], "x".repeat(100_000));
    let text = format!("\nUCX_TLS tcp\n{long}\nUCX_RNDV_THRESH=lots");
    let entries = file::parse(Path::new("ucx.conf"), text.as_bytes(), &mut warnings);
    assert_eq!(warnings[0].cause(), "ucx.conf:2: `UCX_TLS tcp` sets nothing");
    assert!(warnings[1].cause().len() < 400);
    let error = Settings::from_layers(&[entries]).unwrap_err();
    assert_eq!(error.cause(), "ucx.conf:4: UCX_RNDV_THRESH=lots is not valid");
    let endless = file::read(Path::new("/dev/zero"), &mut vec![]).err().unwrap();
    assert_eq!(endless.cause(), "/dev/zero is larger than 1 MiB");
    let mut warnings = vec![];
    assert!(file::read(Path::new("/"), &mut warnings).unwrap().is_empty());
    assert!(warnings[0].cause().starts_with("cannot read /: "));
}

proptest! {
    #[test]
    fn whatever_is_accepted_reads_back_the_same(
        index in 0..Settings::TABLE.len(),
        text in "([0-9]{1,20}|[-^,.: 'eµ]|0x|inf|auto|intra:|[kmgs]|\\PC){0,4}",
    ) {
        let (setting, mut first, mut second) =
            (Settings::TABLE[index], Settings::default(), Settings::default());
        if first.set(setting.name, &text).is_ok() {
            second.set(setting.name, &setting.value(&first)).unwrap();
            prop_assert_eq!(setting.value(&first), setting.value(&second));
        }
    }

    #[test]
    fn any_file_is_read_or_refused_on_one_line(bytes: Vec<u8>) {
        let mut errors = vec![];
        let entries = file::parse(Path::new("ucx.conf"), &bytes, &mut errors);
        for error in errors.into_iter().chain(Settings::from_layers(&[entries]).err()) {
            prop_assert!(error.cause().starts_with("ucx.conf:") && !error.cause().contains('\n'));
        }
    }
}
