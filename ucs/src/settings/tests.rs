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

fn conf(bytes: &[u8]) -> Result<Vec<Entry>> {
    file::parse(Path::new("ucx.conf"), &file::decode(bytes))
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
        ("IB_PKEY", "0x8001", &["0X8001"]),
        ("RC_TIMEOUT", "1s", &["1", "1000000.00us", "1e3ms", "1 sec", "auto"]),
        ("KEEPALIVE_INTERVAL", "90s", &["1.5m", "1.5 min"]),
        ("KEEPALIVE_INTERVAL", "inf", &["Inf"]),
        ("TCP_PORT_RANGE", "50000-50010", &["50000 - 50010", "50000:50010", "50000..50010"]),
        ("LOG_LEVEL", "debug", &["DEBUG", "trace", "data"]),
        ("LOG_FILE", "/tmp/My Logs/%p", &["\"/tmp/My Logs/%p\""]),
        ("PROTO_INFO", "y", &["Yes", "on", "1", "used", "*tag*"]),
        ("WARN_UNUSED_ENV_VARS", "n", &["NO", "off", "0", "false"]),
    ];
    for &(name, clean, forms) in table {
        for form in forms.iter().chain([&clean]) {
            let mut settings = Settings::default();
            settings.set(name, form).unwrap();
            assert_eq!(row(name).value(&settings), clean, "{name}={form}");
        }
    }
    for setting in Settings::TABLE {
        assert_eq!(setting.value(&Settings::default()), setting.default);
    }
}

#[test]
fn a_bad_value_is_refused_with_its_name_and_range() {
    let sizes = ["-1", "-0.5K", "1e30", "18446744073709551616", "nan", "1,024", "1.000", "1,5G"];
    let table: &[(&str, &[&str], &str)] = &[
        ("RNDV_THRESH", &sizes, "use a size from 0 to below 2^64 bytes"),
        ("RNDV_THRESH", &["8Q", "K", "0.5", "near:1K", "16777216T"], "such as 512, 8K"),
        ("RNDV_THRESH", &["atuo"], "did you mean auto?"),
        ("RNDV_SCHEME", &["get_zcpy"], "did you mean get_zcopy?"),
        ("RNDV_SCHEME", &["fast"], "use one of auto, get_zcopy, put_zcopy, am"),
        ("LOG_LEVEL", &["debgu"], "did you mean debug?"),
        ("MAX_RNDV_RAILS", &["65", "-1", "1.5", "two"], "from 0 to 64"),
        ("IB_SL", &["16", "256", "99999999999999999999"], "from 0 to 15, or auto"),
        ("IB_GID_INDEX", &["-1", "256"], "from 0 to 255"),
        ("IB_TRAFFIC_CLASS", &["256"], "from 0 to 255"),
        ("IB_PKEY", &["8001", "0x10000"], "from 0x0 to 0xffff, with its 0x"),
        ("RC_RETRY_COUNT", &["8"], "from 0 to 7"),
        ("RC_VERBS_RNR_RETRY_COUNT", &["8"], "from 0 to 7"),
        ("RC_TIMEOUT", &["-1s", "1e18", "1e999", "5 parsecs"], "from 0s to a year"),
        ("UD_TIMEOUT", &["1ms"], "from 10ms"),
        ("TCP_PORT_RANGE", &["70000", "-5", "2000-1000", "1-"], "from 0 to 65535"),
        ("TLS", &["rc,^ud", "tcp UCX_TLS=sm"], "only names to avoid"),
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
        ("UCX_RC_VERBS_SL", "IB_SL"),
        ("UCX_RC_MLX5_RETRY_COUNT", "RC_RETRY_COUNT"),
        ("UCX_MAX_RNDV_LANES", "MAX_RNDV_RAILS"),
    ] {
        let settings = Settings::from_layers(&[environment(&[(name, "1")], "")]).unwrap();
        let outcome = (settings.warnings().first().map(Error::to_string))
            .or(settings.ignored().first().map(|_| "ignored".into()))
            .or(settings.origin.sources.keys().next().map(|name| name.to_string()))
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
        ("UCX_TLS", "sm"),
        ("MPI_UCX_TLS", "tcp"),
    ];
    let file = conf(b"UCX_IB_SL=99\nUCX_RC_TIMEOUT=2s\nUCX_RC_TIMEOUT=3s").unwrap();
    let layers = [file, environment(&variables, ""), environment(&variables, "MPI_")];
    let settings = Settings::from_layers(&layers).unwrap();
    let told = |name| format!("{} {}", row(name).value(&settings), row(name).source(&settings));
    assert_eq!(told("IB_SL"), "3 environment (UCX_IB_SL)");
    assert_eq!(told("TLS"), "tcp environment (MPI_UCX_TLS)");
    assert_eq!(told("RC_TIMEOUT"), "3s ucx.conf:3");
    assert_eq!(told("RC_SRQ"), "y default");
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "UCX_TLS=rc,tcp\nUCX_LOG_FILE=a#b\n";
    let expected = Settings::from_layers(&[conf(clean.as_bytes()).unwrap()]).unwrap();
    assert_eq!((expected.tls.to_string(), &expected.log_file[..]), ("rc,tcp".into(), "a#b"));
    let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let forms: [Vec<u8>; _] = [
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into(),
        clean.replace('\n', "\r").into(),
        [b"# caf\xe9\n", clean.as_bytes(), b"\x1a"].concat(),
        b"; site\n\n[all]\n\tucx_tls = 'rc, tcp,' # it's fast\nexport UCX_LOG_FILE=\"a#b\" ; x"
            .into(),
        b"TLS: rc,tcp\n[x]\nCPU vendor=Acme*\nUCX_TLS=sm\n[y]\nProduct name=*\nLOG_FILE=a#b".into(),
    ];
    for form in forms {
        let settings = Settings::from_layers(&[conf(&form).unwrap()]).unwrap();
        assert_eq!(settings, expected, "{}", String::from_utf8_lossy(&form));
        assert!(settings.warnings().is_empty());
    }
}

#[test]
fn a_bad_file_is_refused_with_its_line() {
    let why = |text: &str| {
        conf(text.as_bytes()).and_then(|it| Settings::from_layers(&[it])).unwrap_err().to_string()
    };
    assert!(why("\nUCX_TLS tcp").starts_with("ucx.conf:2: `UCX_TLS tcp` sets nothing; write"));
    assert!(why("#\n\nUCX_IB_SL=16").starts_with("ucx.conf:3: UCX_IB_SL=16 is not valid; use"));
    assert!(why(&"x".repeat(100_000)).len() < 400);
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
        if let Err(error) = conf(&bytes).and_then(|it| Settings::from_layers(&[it])) {
            prop_assert!(error.cause().starts_with("ucx.conf:") && !error.cause().contains('\n'));
        }
    }
}
