//! Tests of the client commands. If `URINGLOG_TEST_KAFKA=HOST:PORT` is set, the tests use the
//! broker at `HOST:PORT` instead of starting uringlog.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::*;

/// A broker and an unused topic and group name. `@` in a command is replaced by `unique_name`.
struct ClientFixture {
    _broker: Option<ChildProcess>,
    directory: tempfile::TempDir,
    address: String,
    unique_name: String,
}

impl ClientFixture {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let (broker, address) = match std::env::var("URINGLOG_TEST_KAFKA") {
            Ok(address) => (None, address),
            Err(_) => {
                let (broker, address) = ChildProcess::start_broker(directory.path(), "--quiet");
                (Some(broker), address)
            }
        };
        Self { _broker: broker, directory, address, unique_name: format!("t{}", fastrand::u32(..)) }
    }

    fn build_arguments(&self, arguments: &str) -> String {
        format!("{} --bootstrap-server {}", arguments.replace('@', &self.unique_name), self.address)
    }

    fn run_command(&self, arguments: &str, input: &str) -> (i32, String) {
        let (exit_code, output) =
            run_cli(self.directory.path(), &self.build_arguments(arguments), input);
        (exit_code, output.replace(&self.unique_name, "@"))
    }

    fn run_command_with_input(&self, arguments: &str, input: &str) -> String {
        let (exit_code, output) = self.run_command(arguments, input);
        assert_eq!(exit_code, 0, "{arguments}: {output}");
        output
    }

    fn run_successfully(&self, arguments: &str) -> String {
        self.run_command_with_input(arguments, "")
    }

    fn run_failing_command(&self, arguments: &str) -> String {
        let (exit_code, output) = self.run_command(arguments, "");
        assert_eq!((exit_code, output.lines().count()), (1, 1), "{arguments}: {output}");
        output
    }

    /// Runs `arguments` with `--json`, and returns `column_name` of each output row as a JSON array.
    fn get_column(&self, arguments: &str, column_name: &str) -> Value {
        let rows: Vec<Value> =
            serde_json::from_str(&self.run_successfully(&format!("{arguments} --json"))).unwrap();
        rows.iter().map(|row| row[column_name].clone()).collect()
    }
}

#[test]
fn topic_is_created_described_altered_and_deleted() {
    let fixture = ClientFixture::new();
    assert_eq!(
        fixture
            .run_successfully("topics create --topic @ --partitions 2 --config retention.ms=72h"),
        "Created topic @\n"
    );
    assert!(fixture.run_failing_command("topics --create --topic @").contains("already exists"));
    fixture.run_successfully("topics --create --topic @ --if-not-exists");
    assert!(fixture.run_successfully("topics list").lines().any(|line| line == "@"));
    fixture.run_successfully("topics alter --topic @ --partitions 3");
    wait_until!(fixture.get_column("topics describe --topic @", "partition") == json!([0, 1, 2]));
    let table = fixture.run_successfully("topics describe --topic @");
    assert!(table.starts_with("TOPIC") && table.contains("retention.ms=259200000"), "{table}");
    fixture.run_successfully("configs --entity-type topics --entity-name @ --alter --add-config cleanup.policy=[compact,delete],segment.bytes=2MiB --delete-config retention.ms");
    wait_until!({
        fixture.get_column("configs describe --topic @", "value")
            == json!(["compact,delete", "2097152"])
    });
    assert!(
        fixture
            .run_failing_command("configs alter --topic @ --add-config retention.mss=1")
            .contains("retention.mss")
    );
    assert!(
        fixture.run_successfully("configs describe --broker 1 --all").contains("num.partitions")
    );
    fixture.run_successfully("topics delete --topic @");
    wait_until!({
        fixture.run_command("topics describe --topic @", "")
            == (1, "error: topic @: it does not exist\n".into())
    });
    fixture.run_successfully("topics delete --topic @ --if-exists");
    fixture.run_failing_command("consume --topic @");
}

#[test]
fn lines_round_trip_with_keys_and_headers() {
    let fixture = ClientFixture::new();
    let parse_flags =
        "--property parse.key=true --property parse.headers=true --property null.marker=-";
    fixture.run_command_with_input(
        &format!("produce --topic @ --compression-codec zstd --header from=test {parse_flags}"),
        "\u{feff}a:1,a:-\tké\tone\ttwo\r\n-\t-\t\n\tk\t-",
    );
    let output = fixture.run_successfully("consume --topic @ --from-beginning --max-messages 3 --property print.key=true --property print.headers=true");
    assert_eq!(
        output,
        "a:1,a:null,from:test\tké\tone\ttwo\nfrom:test\tnull\t\nfrom:test\tk\tnull\n"
    );
    let last_record: Value = serde_json::from_str(
        &fixture.run_successfully("consume --topic @ --partition 0 --offset 2 --until-end --json"),
    )
    .unwrap();
    assert_eq!(
        [&last_record["offset"], &last_record["key"], &last_record["value"]],
        [&json!(2), &json!("k"), &Value::Null]
    );

    let (exit_code, output) = fixture
        .run_command("produce --topic @ --property parse.key=true", "k\tkept\nno key\nk\tnever\n");
    assert!(exit_code == 1 && output.contains("line 2 was not sent"), "{output}");
    assert_eq!(
        fixture.run_successfully("consume --topic @ --partition 0 --offset 3 --until-end"),
        "kept\n"
    );
    assert!(
        fixture
            .run_failing_command("consume --topic @ --max-messages 1 --timeout-ms 1")
            .contains("only 0 of 1")
    );
    assert!(
        fixture
            .run_failing_command("consume --topic @ --partition 0 --offset 9")
            .contains("spans offsets 0 to 4")
    );
}

#[test]
fn group_resumes_reports_lag_and_is_reset_and_deleted() {
    let fixture = ClientFixture::new();
    fixture.run_command_with_input("produce --topic @", "0\n1\n2\n3\n4\n");
    let consume_command = "consume --topic @ --group @ --from-beginning --max-messages 2";
    assert_eq!(
        [fixture.run_successfully(consume_command), fixture.run_successfully(consume_command)],
        ["0\n1\n", "2\n3\n"]
    );
    assert!(fixture.run_successfully("groups list").lines().any(|line| line == "@"));
    let get_lag = || fixture.get_column("groups describe --group @", "lag");
    assert!(
        fixture
            .run_successfully("groups reset-offsets --group @ --all-topics --to-earliest")
            .contains("Add --execute")
    );
    assert_eq!(get_lag(), json!([1]));
    for (reset_flag, expected) in [
        ("--to-earliest", 5),
        ("--shift-by 3", 2),
        ("--to-offset 99", 0),
        ("--by-duration PT1H", 5),
    ] {
        fixture.run_successfully(&format!(
            "groups --reset-offsets --group @ --topic @ {reset_flag} --execute"
        ));
        assert_eq!(get_lag(), json!([expected]), "{reset_flag}");
    }

    let mut member = ChildProcess::start(
        fixture.directory.path(),
        &fixture.build_arguments("consume --topic @ --group @"),
    );
    assert_eq!(member.read_first_line(), "0\n");
    assert_eq!(
        fixture.get_column("groups describe --group @ --members", "partitions"),
        json!([["@-0"]])
    );
    assert!(
        fixture
            .run_failing_command("groups reset-offsets --group @ --topic @ --to-latest --execute")
            .contains("has members")
    );
    assert!(fixture.run_failing_command("groups delete --group @").contains("still has members"));
    assert!(member.signal_and_wait(Signal::SIGINT).status.success());
    assert_eq!(get_lag(), json!([0]));
    fixture.run_successfully("groups delete --group @");
    assert!(fixture.run_failing_command("groups describe --group @").contains("does not exist"));
}

#[test]
fn piped_records_are_streamed_and_closed_stdout_is_not_an_error() {
    let fixture = ClientFixture::new();
    fixture.run_successfully("topics create --topic @ --partitions 3");
    let build_client_command =
        |arguments| build_command(fixture.directory.path(), &fixture.build_arguments(arguments));
    let mut producer =
        build_client_command("produce --topic @").stdin(Stdio::piped()).spawn().unwrap();
    let mut input = producer.stdin.take().unwrap();
    input.write_all(b"first\n").unwrap();
    assert_eq!(
        fixture.run_successfully("consume --topic @ --from-beginning --max-messages 1"),
        "first\n"
    );
    (0..200_000).for_each(|index| input.write_all(format!("{index}\n").as_bytes()).unwrap());
    drop(input);
    assert!(producer.wait().unwrap().success());
    assert_eq!(
        fixture.run_successfully("consume --topic @ --from-beginning --until-end").lines().count(),
        200_001
    );

    let mut consumer = build_client_command("consume --topic @ --from-beginning").spawn().unwrap();
    drop(consumer.stdout.take());
    assert_eq!(decode_utf8(&consumer.wait_with_output().unwrap().stderr), "");
}

#[test]
fn unreachable_broker_error_is_one_line_with_address_and_reason() {
    let directory = tempfile::tempdir().unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    // A connected socket reserves its port without listening on it.
    let connected_socket = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let address = connected_socket.local_addr().unwrap().to_string();
    for command in [
        "topics list",
        "configs describe --topic t",
        "groups list",
        "produce --topic t",
        "consume --topic t",
    ] {
        let (exit_code, output) =
            run_cli(directory.path(), &format!("{command} --bootstrap-server {address}"), "");
        assert!(
            exit_code == 1
                && output.lines().count() == 1
                && output.contains(&address)
                && output.contains("nothing listens"),
            "{output}"
        );
    }
    assert!(run_cli(directory.path(), "completions bash", "").1.contains("--from-beginning"));
}

#[test]
fn invalid_command_fails_without_side_effects() {
    let fixture = ClientFixture::new();
    fixture.run_command_with_input("produce --topic @", "0\n");
    fixture.run_successfully("consume --topic @ --group @ --from-beginning --until-end");
    for command in [
        "groups delete --group @ --dry-run",
        "groups delete-offsets --group @ --topic @ --dry-run",
        "groups reset-offsets --group @ --topic @ --execute",
        "groups list --state bogus",
        "topics delete --topic @ --partitions 1",
        "topics delete",
        "topics",
        "configs describe --topic @ --add-config retention.ms=1",
        "produce --topic @ --property parse.keys=true",
    ] {
        assert_eq!(fixture.run_command(command, "").0, 2, "{command}");
    }
    fixture.run_failing_command("topics alter --topic @ --partitions 3 --config retention.mss=1");
    fixture.run_failing_command("configs alter --topic @ --delete-config retention.mss");
    fixture.run_failing_command(
        "groups reset-offsets --group @x --all-topics --to-earliest --execute",
    );
    assert_eq!(fixture.get_column("topics describe --topic @", "partition"), json!([0]));
    assert_eq!(fixture.get_column("groups describe --group @", "current_offset"), json!([1]));

    let future_timestamp = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1);
    for (zone, offset) in [("", 1), ("Z", 1), (".000+02:00", 0), ("+0200", 0), ("-05:00", 1)] {
        let datetime_text = future_timestamp.strftime("%FT%T");
        let reset_command = format!(
            "groups reset-offsets --group @ --topic @ --dry-run --to-datetime {datetime_text}{zone}"
        );
        assert_eq!(fixture.get_column(&reset_command, "new_offset"), json!([offset]), "{zone}");
    }
}

#[test]
fn producer_respects_max_message_bytes_and_sends_headers_verbatim() {
    let fixture = ClientFixture::new();
    fixture.run_successfully("topics create --topic @ --config max.message.bytes=2000");
    fixture
        .run_command_with_input(r"produce --topic @ --header path=C:\temp", &"line\n".repeat(1000));
    let output = fixture.run_successfully(
        "consume --topic @ --from-beginning --until-end --property print.headers=true",
    );
    assert_eq!(output, "path:C:\\temp\tline\n".repeat(1000));
}

#[test]
fn members_read_added_partitions_from_their_start() {
    let fixture = ClientFixture::new();
    fixture.run_successfully("topics create --topic @ --partitions 2");
    let arguments = fixture.build_arguments("consume --topic @ --group @");
    let members = [(); 2].map(|()| ChildProcess::start(fixture.directory.path(), &arguments));
    let describe_command = "groups describe --group @ --json";
    let count_partitions_at_offset = |offset: i64| {
        fixture
            .run_command(describe_command, "")
            .1
            .matches(&format!("\"current_offset\": {offset}"))
            .count()
    };
    wait_until!({
        count_partitions_at_offset(0) == 2
            && fixture.get_column("groups describe --group @ --state", "members") == json!([2])
    });
    fixture.run_successfully("topics alter --topic @ --partitions 4");
    wait_until!({
        fixture.get_column("topics describe --topic @", "partition") == json!([0, 1, 2, 3])
    });
    (0..4).for_each(|index| {
        _ = fixture
            .run_command_with_input(&format!("produce --topic @ --partition {index}"), "new\n")
    });
    wait_until!(count_partitions_at_offset(1) == 4);
    let member_outputs = members
        .map(|member| decode_utf8(&member.signal_and_wait(Signal::SIGINT).stdout).to_string());
    assert_eq!(member_outputs.concat(), "new\n".repeat(4));
}
