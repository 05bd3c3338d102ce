//! Batch files.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::{PERFTEST, assert_fails, start, succeed};

/// A file in a directory of its own. It shows as its path.
pub(crate) struct File(PathBuf);

impl File {
    pub(crate) fn new(name: &str, bytes: impl AsRef<[u8]>) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        // Relaxed: only the number matters.
        let unique = (std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let directory = std::env::temp_dir().join(format!("ucr-batch-{}-{}", unique.0, unique.1));
        std::fs::create_dir_all(&directory).unwrap();
        std::fs::write(directory.join(name), bytes).unwrap();
        Self(directory.join(name))
    }
}

impl std::fmt::Display for File {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.display().fmt(f)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        std::fs::remove_file(&self.0).unwrap();
        std::fs::remove_dir(self.0.parent().unwrap()).unwrap();
    }
}

/// The name, test, size and iterations of each result.
fn results(words: &str) -> Value {
    let records: Vec<Value> = serde_json::from_str(&succeed(PERFTEST, words)).unwrap();
    records.iter().map(|r| json!([r["name"], r["test"], r["size"], r["iterations"]])).collect()
}

#[test]
fn the_sample_of_the_first_release_keeps_its_meaning() {
    let file = File::new("tests", include_bytes!("../fixtures/batch"));
    let expected = json!([
        ["short", "tag_lat", 8, 20],
        ["scattered", "tag_bw", 1048, 5],
        ["fetch-add", "ucp_fadd", 4, 5]
    ]);
    assert_eq!(results(&format!("-l -n 5 --json -b {file}")), expected);
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let plain = "one -t tag_bw -s 64\ntwo -t ucp_fadd -n 7\n";
    let untidy = "\n # a comment\n\tone\t-t  tag_bw -s 64 \t# why\n \n\u{a0}two -t ucp_fadd -n 7 ";
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    for bytes in [
        plain.into(),
        untidy.into(),
        plain.replace('\n', "\r").into(),
        [b"# caf\xe9\n", plain.as_bytes()].concat(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
    ] {
        let file = File::new("tests", &bytes);
        let found = results(&format!("-l -n 5 --json -b {file}"));
        assert_eq!(found, json!([["one", "tag_bw", 64, 5], ["two", "ucp_fadd", 8, 7]]));
    }
}

#[test]
fn each_line_of_one_file_goes_with_each_of_the_next() {
    let tests = File::new("tests", "ucp -t tag_bw -D iov\nuct -t put_bw -x shm -D bcopy\n");
    let sizes = File::new("sizes", "small -s 1\nlarge -s 1k -n 3\n");
    assert_eq!(
        results(&format!("--pair --verify -n 5 -s 9 -D contig --json -b {tests} -b {sizes}")),
        json!([
            ["ucp/small", "tag_bw", 1, 5],
            ["ucp/large", "tag_bw", 1024, 3],
            ["uct/small", "put_bw", 1, 5],
            ["uct/large", "put_bw", 1024, 3]
        ])
    );
    let table = succeed(PERFTEST, &format!("-l -n 5 -f -b {tests} -b {sizes}"));
    assert_eq!(table.matches("# iterations").count(), 1);
    assert!(table.lines().last().unwrap().starts_with("uct/large                  3 "), "{table}");
    assert!(succeed(PERFTEST, &format!("-l -n 5 -b {tests}")).contains("\n+uct-------"));
}

#[test]
fn a_name_stays_plain_text() {
    let names = ["=1+1", "a,\"b\"", "@x", "+é\\", "a#b"];
    let file = File::new("=a,b", names.map(|name| format!("{name} -t tag_bw\n")).concat());
    let csv = succeed(PERFTEST, &format!("-l -n 5 -f -v -b {file}"));
    let starts =
        ["\"'=a,b\",iterations,", "'=1+1,5,", "\"a,\"\"b\"\"\",5,", "'@x,5,", "'+é\\,5,", "a#b,5,"];
    assert_eq!(csv.lines().count(), starts.len(), "{csv}");
    assert!(csv.lines().zip(starts).all(|(line, start)| line.starts_with(start)), "{csv}");
    let found = results(&format!("-l -n 5 --json -b {file}"));
    assert_eq!(found, json!(names.map(|name| json!([name, "tag_bw", 8, 5]))));
}

#[test]
fn a_mistake_is_reported_with_its_line_before_anything_runs() {
    for (line, cause) in [
        ("x -t nope", "invalid value 'nope'"),
        ("x -t tag_bw -s", "a value is required"),
        ("x -t tag_bw --bogus", "unexpected argument '--bogus'"),
        ("x -t ucp_add -s 5", "-s must be 4 or 8"),
        ("x -s 8", "give a test with -t"),
        ("-t tag_bw", "a line starts with the test's name"),
        ("two words -t tag_bw", "\"words\" is not a flag"),
        ("x -t tag_bw -b tests", "-b is for the command line"),
        ("x -t tag_bw --json", "--json is for the command line"),
        ("x -h", "-h and -V name no test"),
        ("x\x1b[2J -t tag_bw", "\"x\\u{1b}[2J\" is not plain"),
    ] {
        let file = File::new("tests", format!("good -t tag_bw\r\n\r\n# comment\r\n{line}\r\n"));
        let outcome = start(PERFTEST, &format!("-l -n 5 -b {file}")).finish();
        assert_eq!(outcome.out, "");
        assert_fails(outcome, &format!("{file}:4: {cause}"));
    }
    for (bytes, cause) in [(vec![b'#'], "has no test"), (vec![b' '; 2 << 20], "is over 1 MiB")] {
        let file = File::new("tests", bytes);
        assert_fails(start(PERFTEST, &format!("-l -b {file}")).finish(), cause);
        assert_fails(start(PERFTEST, &format!("-l -b {file}x")).finish(), "No such file");
    }
}

#[test]
fn a_test_that_fails_is_named_and_the_results_before_it_are_kept() {
    let file = File::new("tests", "good -t tag_bw\nbad -t fadd -x cma\n");
    let outcome = start(PERFTEST, &format!("--pair -n 5 --json -b {file}")).finish();
    assert_eq!(serde_json::from_str::<Value>(&outcome.out).unwrap()[0]["name"], "good");
    assert_fails(outcome, "bad: ");
}
