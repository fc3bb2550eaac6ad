//! The columns, their units, and what scripts written for `ucx_perftest` rely on.

use std::{fs, os::unix::fs::symlink, process::Command, time::Instant};

use crate::command::{RUCX, batch, json, scratch, start, start_as};

fn assert_near(found: f64, expected: f64) {
    assert!((found / expected - 1.0).abs() < 0.02, "{found} is not near {expected}");
}

#[test]
fn the_figures_agree_with_each_other_and_with_the_clock() {
    for (test, legs) in [("tag_lat", 2.0), ("tag_bw", 1.0)] {
        let start = Instant::now();
        let result = &json(&format!("--local -t {test} -s 4K --seconds 0.3"))[0];
        let figure = |path| result.pointer(path).unwrap().as_f64().unwrap();
        let (mean, rate) = (figure("/latency_us/mean"), figure("/messages_per_s"));
        assert_near(mean * rate, 1e6);
        assert_near(figure("/bandwidth_mib_s"), rate / 256.0);
        assert!(0.0 < figure("/latency_us/p50"), "{result}");
        assert!(figure("/latency_us/p50") <= figure("/latency_us/p99"), "{result}");
        let measured = figure("/iterations") * legs / rate;
        assert!(measured < start.elapsed().as_secs_f64(), "{result}");
        assert!(result["test"] == test && result["size"] == 4096, "{result}");
        assert!(result["lanes"][0]["role"] == "am" && result["lanes"][0]["device"] == "memory");
    }
}

#[test]
fn under_the_name_of_ucx_perftest_it_prints_that_table() {
    let link = scratch("ucx_perftest");
    symlink(RUCX, &link).unwrap();
    let out =
        start_as(Command::new(&link), "-l -t tag_lat -n 1234 -w 0 -N -R 99.9").wait().succeeds();
    assert!(out[2].contains("|        latency (usec)        |   bandwidth (MB/s)  |"), "{out:#?}");
    assert!(out[4].starts_with("|    Stage     | # iterations | 99.9%ile | average |"), "{out:#?}");
    let last: Vec<_> = out.last().unwrap().split_whitespace().collect();
    assert!(last.len() == 9 && last[..2] == ["Final:", "1,234"], "{out:#?}");
    assert!(out[1..].iter().all(|line| line.len().abs_diff(107) <= 1), "{out:#?}");
    start_as(Command::new(&link), "-Z").wait().fails(2, "Usage: ucx_perftest ");
}

#[test]
fn batch_files_multiply_and_name_the_csv_rows() {
    let kinds = batch("kinds", ["# comment", "lat -t tag_lat", "", "bw -t tag_bw -n 7"]);
    let sizes = batch("sizes", ["small -s 8", "big -s 64K"]);
    let out = start(&format!("-l -n 5 -w 0 -v -f {kinds} {sizes}")).wait().succeeds();
    let columns = "50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";
    assert_eq!(out[0], format!("kinds,sizes,iterations,{columns}"));
    let rows: Vec<_> = out[1..].iter().map(|row| row.rsplitn(8, ',').last().unwrap()).collect();
    assert_eq!(rows, ["lat,small,5", "lat,big,5", "bw,small,7", "bw,big,7"]);
}

#[test]
fn a_sweep_is_plotted() {
    let path = scratch("sweep.svg");
    assert_eq!(json("-l -t tag_bw --sizes 0..1K -n 10 -w 0 --plot sweep.svg").len(), 12);
    let svg = fs::read_to_string(path).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("tag_bw") && svg.contains("MiB/s"));
    assert_eq!(svg.matches("<circle").count(), 11, "one for each size that has a bandwidth");
}
