//! What sets each vendor's devices apart. The expected sizes are worked out from the providers' sources.

use super::isolated;
use super::rig::*;
use crate::profile::PROFILES;
use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};

pub fn paths() -> Vec<PathBuf> {
    let devices = ibv_get_device_list(None).unwrap();
    let path = |&device| CStr::from_bytes_until_nul(&view::<IbvDevice>(device).ibdev_path).unwrap();
    let listed = devices.iter().take_while(|device| device.non_null().is_some());
    listed.map(|device| path(device).to_str().unwrap().into()).collect()
}

fn read(directory: &Path, file: &str) -> String {
    fs::read_to_string(directory.join(file)).unwrap().trim_end().into()
}

fn pinned() -> u64 {
    crate::counts::read("pinned_bytes").unwrap()
}

/// The sends, receives and inline bytes that a QP is granted, and the KiB that it pins.
fn grant(end: &End, qp_type: u32, [sends, receives, inline]: [u32; 3]) -> Result<[u32; 4], Errno> {
    let cap = QpCap {
        max_send_wr: sends,
        max_recv_wr: receives,
        max_send_sge: 2,
        max_recv_sge: 1,
        max_inline_data: inline,
    };
    let mut init =
        QpInitAttr { send_cq: end.cq, recv_cq: end.cq, cap, qp_type, ..Default::default() };
    let before = pinned();
    made(ibv_create_qp(end.pd, &mut init))?;
    let cap = init.cap;
    Ok([cap.max_send_wr, cap.max_recv_wr, cap.max_inline_data, (pinned() - before) as u32 >> 10])
}

#[test]
fn sysfs_agrees_with_verbs() {
    for profile in PROFILES {
        isolated(profile.name, "", &[], || {
            let paths = paths();
            assert_eq!(paths.len(), usize::from(profile.devices));
            for (index, path) in paths.iter().enumerate() {
                let end = End::new(index, if profile.ud { UD } else { RC });
                let (port, attr) =
                    (end.port(), query(|out| ibv_query_device(end.context, out)).unwrap());
                assert_eq!(read(path, "ports/1/state"), "4: ACTIVE");
                assert!(
                    read(path, "ports/1/rate").starts_with(&format!("{} Gb/sec", profile.gbps))
                );
                assert_eq!(read(path, "device/device"), format!("{:#06x}", attr.vendor_part_id));
                assert_eq!(
                    path.canonicalize().unwrap().ancestors().nth(2),
                    path.join("device").canonicalize().ok().as_deref()
                );
                let classes = path.ancestors().nth(2).unwrap();
                let name = read(classes, &format!("infiniband_verbs/uverbs{index}/ibdev"));
                assert!(path.ends_with(name));
                if port.link_layer == 2 {
                    let interface = read(path, "ports/1/gid_attrs/ndevs/1");
                    let mtu: u32 = read(classes, &format!("net/{interface}/mtu")).parse().unwrap();
                    assert_eq!(128 << port.active_mtu, (1 << (mtu - 96).ilog2()).min(4096));
                }
                end.close();
            }
        });
    }
}

#[test]
fn a_p5_has_eight_switches_on_two_nodes() {
    isolated("efa-p5", "", &[], || {
        let paths = paths();
        assert!(paths[0].ends_with("rdmap79s0") && paths[31].ends_with("rdmap201s0"));
        let switch = |path: &PathBuf| path.join("device/../..").canonicalize().unwrap();
        assert!(paths.chunk_by(|a, b| switch(a) == switch(b)).map(<[_]>::len).eq([4; 8]));
        let nodes = paths.iter().map(|path| read(path, "device/numa_node"));
        assert!(nodes.eq([["0"; 16], ["1"; 16]].concat()));
        assert!(read(&paths[0], "device/local_cpulist").starts_with('0'));

        let end = End::new(31, SRD);
        let more = std::iter::from_fn(|| end.create_qp(SRD, 4, Handle::NULL).ok());
        assert_eq!((more.count(), Errno::last()), (255, Errno::ENOMEM));
        End::new(30, SRD).close();
    });
}

#[test]
fn a_bond_shows_its_members() {
    isolated("mlx5-roce-bond", "", &[], || {
        let path = &paths()[0];
        let bond = path.with_file_name("../net").join(read(path, "ports/1/gid_attrs/ndevs/3"));
        assert_eq!(read(&bond, "bonding/ad_num_ports"), "2");
        assert_eq!(
            [read(&bond, "speed"), read(&bond, "lower_ens1f1np1/speed")],
            ["400000", "200000"]
        );
    });
}

#[test]
fn sysfs_follows_the_faults_and_is_made_once() {
    isolated("mlx5-roce", "tclass=104", &[], || {
        let first = paths();
        assert_eq!(read(&first[0], "tc/1/traffic_class"), "Global tclass=104");
        set_faults(c"device=0,port=down;device=1,speed=800,mtu=1024");
        let paths = paths();
        assert_eq!(read(&paths[0], "ports/1/state"), "1: DOWN");
        assert_eq!(read(&paths[1], "ports/1/rate"), "800 Gb/sec (4X XDR)");
        assert_eq!(read(&paths[1], "device/net/ens2f0np0/mtu"), "1500");
        let port = End::new(1, UD).port();
        assert_eq!((port.active_speed, port.active_speed_ex, port.active_mtu), (128, 256, 3));

        fs::remove_file(first[0].join("fw_ver")).unwrap();
        set_faults(c"tclass=104");
        assert_eq!(self::paths(), first);
        assert_eq!(read(&first[0], "fw_ver"), "28.39.1002");
        set_faults(c"sysfs=none");
        assert_eq!(self::paths()[0], Path::new("/sys/class/infiniband/mlx5_0"));
    });
}

#[test]
fn queues_are_sized_as_each_provider_sizes_them() {
    let table = [
        ("mlx5-ib", RC, [100, 100, 0], Ok([128, 128, 60, 36])),
        ("mlx5-ib", RC, [256, 0, 188], Ok([341, 0, 188, 128])),
        ("mlx5-ib", RC, [1, 0, 828], Ok([1, 0, 828, 4])),
        ("mlx5-ib", RC, [1, 0, 829], Err(Errno::EINVAL)),
        ("mlx5-ib", RC, [8193, 0, 0], Err(Errno::EINVAL)),
        ("mlx5-ib", UD, [1, 0, 956], Ok([1, 0, 956, 4])),
        ("bnxt", RC, [16, 0, 96], Ok([16, 0, 96, 36])),
        ("bnxt", RC, [128, 128, 0], Ok([128, 128, 0, 104])),
        ("irdma", RC, [16, 16, 101], Ok([63, 31, 101, 24])),
        ("irdma", RC, [16, 16, 102], Err(Errno::EINVAL)),
        ("efa-p5", UD, [100, 100, 32], Ok([128, 128, 32, 0])),
        ("roce", RC, [100, 100, 1], Ok([100, 100, 1, 16])),
    ];
    for rows in table.chunk_by(|a, b| a.0 == b.0) {
        isolated(rows[0].0, "", &[], || {
            let end = End::new(0, UD);
            rows.iter().for_each(|&(_, kind, asked, granted)| {
                assert_eq!(grant(&end, kind, asked), granted)
            });
        });
    }
}

#[test]
fn bnxt_refuses_inline_data_and_leaves_errno_alone() {
    isolated("bnxt", "", &[], || {
        let end = End::new(0, UD);
        Errno::ENOTTY.set();
        assert_eq!(grant(&end, RC, [1, 1, 97]), Err(Errno::ENOTTY));
    });
}

#[test]
fn old_irdma_drops_inline_data_and_mislabels_receives() {
    let cases: [(_, &[_], _); 2] =
        [("", &["first SGE"], (wc::RECV_RDMA_WITH_IMM, 3)), ("provider=new", &[], (wc::RECV, 8))];
    for (faults, complaints, expected) in cases {
        isolated("irdma", faults, complaints, || {
            let (a, b) = pair(RC);
            b.receive(1, 0, 8);
            let list = [3, 5].map(|length| Sge { addr: a.buffer as u64, length, lkey: 0 });
            a.post_list(wr::SEND_WITH_IMM, send_flag::INLINE, &list);
            let wc = b.wait();
            assert_eq!((wc.opcode, wc.byte_len), expected);
        });
    }
}

#[test]
fn efa_shares_or_refuses_a_second_handle_for_a_gid() {
    isolated("efa-p5", "", &[], || {
        let (a, _b) = pair(SRD);
        assert!(made(ibv_create_ah(a.pd, &a.path())).is_ok());
        set_faults(c"ah=unique");
        assert_eq!(made(ibv_create_ah(a.pd, &a.path())), Err(Errno::EINVAL));
    });
}

#[test]
fn only_ports_on_one_network_reach_each_other() {
    let table = [
        ("mlx5-ib", "subnet=2", true, true),
        ("mlx5-ib", "subnet=device", false, false),
        ("mlx5-ib", "fabric=device", true, false),
        ("mlx5-roce", "subnet=device", true, true),
    ];
    for (profile, faults, same_prefix, reaches) in table {
        isolated(profile, faults, &[], || {
            let (a, b) = pair(RC);
            assert_eq!(a.peer.gid[..8] == b.peer.gid[..8], same_prefix);
            let status = if reaches { status::SUCCESS } else { status::RETRY_EXC_ERR };
            assert_eq!(a.outcome(wr::RDMA_WRITE, 8).0, status);
        });
    }
}

#[test]
fn a_packet_beyond_the_receivers_mtu_is_lost() {
    isolated("mlx5-roce", "device=1,mtu=1024", &[], || {
        let (a, b) = pair(UD);
        b.receive(1, 0, 2000);
        assert_eq!([1025, 1024].map(|length| a.outcome(wr::SEND, length)), [DONE; 2]);
        assert_eq!(b.wait().byte_len, 40 + 1024);
    });
}

#[test]
fn the_traffic_class_can_be_read_back() {
    isolated("mlx5-roce", "", &[], || {
        let (a, _b) = pair(UD);
        let mut path = a.path();
        path.grh.traffic_class = 106;
        made(ibv_create_ah(a.pd, &path)).unwrap();
        let class = |device| crate::counts::read(&format!("traffic_class/mlx5_{device}"));
        assert_eq!([0, 1].map(class), [Ok(106), Ok(0)]);
    });
}
