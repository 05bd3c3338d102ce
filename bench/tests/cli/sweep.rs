//! `--sweep` and `--plot`.

use serde_json::{Value, json};

use crate::batch::File;
use crate::{PERFTEST, assert_fails, start, succeed};

/// The plot's texts, and how many points each of its series' lines has.
fn contents(plot: &File) -> (Vec<String>, Vec<usize>) {
    let svg = std::fs::read_to_string(plot.to_string()).unwrap();
    let document = roxmltree::Document::parse(&svg).unwrap();
    let elements = || document.descendants().filter(|node| node.is_element());
    let shapes = ["svg", "rect", "line", "polyline", "polygon", "circle", "text"];
    assert!(elements().all(|node| shapes.contains(&node.tag_name().name())));
    let texts = elements().filter(|node| node.has_tag_name("text"));
    let lines = elements().filter(|node| node.attribute("stroke-width") == Some("2"));
    (
        texts.map(|node| node.text().unwrap().trim().into()).collect(),
        lines
            .filter_map(|line| Some(line.attribute("points")?.split_whitespace().count()))
            .collect(),
    )
}

#[test]
fn alone_it_plots_each_transport_with_a_peer_of_its_own() {
    let plot = File::new("plot.svg", "");
    let table =
        succeed(PERFTEST, &format!(r"UCX_TLS=\shm,tcp --sweep -s 4k,0,8,1m -n 5 --plot {plot}"));
    assert!(table.starts_with("shm/memory (tag_lat, tag_bw)"), "{table}");
    let (texts, lines) = contents(&plot);
    for text in ["shm/memory", "tcp/lo", "Latency", "Bandwidth", "MiB/s", "8"] {
        assert!(texts.iter().any(|found| found == text), "{text} is not among {texts:?}");
    }
    assert_eq!(lines, [3, 3, 3, 3, 2, 2], "two series in each chart, and in the legend");
}

#[test]
fn each_test_of_a_batch_is_a_series_whose_name_stays_text() {
    let names = ["</text><script>alert(1)</script>", "=a&amp;\"b\",]]>", "延迟\u{ffff}"];
    let [first, second, third] = names;
    let batch = File::new(
        "tests",
        format!("{first} -t tag_lat -s 1,3\n{second} -t ucp_fadd\n{third} -t ucp_get"),
    );
    let plot = File::new("plot.svg", "");
    let words = format!("-l --sweep -n 2 -b {batch}");
    let rows: Vec<Value> =
        serde_json::from_str(&succeed(PERFTEST, &format!("{words} --json --plot {plot}"))).unwrap();
    let points: Vec<_> = rows.iter().map(|row| json!([row["name"], row["size"]])).collect();
    let start = json!([[first, 1], [first, 3], [second, 4], [second, 8], [third, 8], [third, 16]]);
    assert_eq!((json!(points[..6]), points.last()), (start, Some(&json!([third, 16 << 20]))));
    let (texts, _) = contents(&plot);
    assert_eq!(texts[texts.len() - 3..], [first, second, "延迟\u{fffd}"]);

    let csv = succeed(PERFTEST, &format!("{words} -v -s 8"));
    assert!(
        csv.starts_with("name,size,") && csv.contains("\n\"'=a&amp;\"\"b\"\",]]>\",8,"),
        "{csv}"
    );
}

#[test]
fn one_point_or_none_still_makes_a_plot() {
    for (size, points) in [(64, 1), (0, 0)] {
        let plot = File::new("plot.svg", "");
        succeed(PERFTEST, &format!("-l --sweep -t tag_bw -s {size} -n 5 --plot {plot}"));
        let (texts, lines) = contents(&plot);
        assert_eq!(
            (&**texts.last().unwrap(), lines.iter().sum::<usize>()),
            ("tag_bw", 2 * points + 2)
        );
    }
}

#[test]
fn mistakes_are_reported_before_anything_is_measured_or_overwritten() {
    let plot = File::new("plot.svg", "an older plot");
    for (words, cause) in [
        (format!("--pair -t tag_lat --plot {plot}"), "--sweep"),
        (format!("--sweep --plot {plot}/below.svg"), "--plot: writing"),
        (format!("--sweep -t ucp_fadd -s 8,16 --plot {plot}"), "-s must be 4 or 8"),
        (format!("--sweep -t mem_reg --plot {plot}"), "mem_reg takes no peer"),
        (format!("-l --sweep --plot {plot}"), "give a test"),
    ] {
        let outcome = start(PERFTEST, &words).finish();
        assert_eq!(outcome.out, "", "{words}");
        assert_fails(outcome, cause);
    }
    assert_eq!(std::fs::read_to_string(plot.to_string()).unwrap(), "an older plot");
}

#[test]
fn what_was_measured_before_a_failure_is_plotted() {
    let plot = File::new("plot.svg", "");
    let words = format!("--sweep -t am_lat -x shm -s 8,16,32,1m -n 5 --plot {plot}");
    assert_fails(start(PERFTEST, &words).finish(), "am_lat of 1048576 bytes");
    assert_eq!(contents(&plot).1, [3, 3, 2]);
}
