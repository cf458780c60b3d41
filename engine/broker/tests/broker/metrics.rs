//! Tests of the `/metrics`, `/healthz` and `/readyz` HTTP endpoints.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};

use uringlog_broker::{Broker, Settings};

use crate::support::*;

pub(crate) fn send_http_get(address: SocketAddr, path: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    write!(stream, "GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
    String::from_utf8(read_until_closed(stream)).unwrap()
}

#[test]
fn metrics_count_requests_and_escape_label_values() {
    let mut node = TestNode::start(&[("metrics.listener", "127.0.0.1:0")]);
    let topic = node.create_topic(2, &[]);
    let record_batch = build_batch(&[b"a", b"b"]);
    let group = GroupId("x\"} 1\n\\".into());
    [0, 1, 1, 7]
        .into_iter()
        .for_each(|partition| _ = node.produce_batch(&topic, partition, &record_batch));
    node.read_all_records(&topic, 0);
    node.create_group_id();
    wait_until!(node.commit_offset(&build_commit_request(&group, &topic, 1, 1)).is_none());
    let address = node.broker().metrics_address().unwrap();
    let partition_labels = format!("topic=\"{}\",partition=\"1\"", topic.name.as_str());
    let metrics_text = send_http_get(address, "/metrics");
    let get_metric_value = |series: &str| {
        metrics_text
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse::<f64>().ok())
            .unwrap_or_else(|| panic!("series {series} is missing from {metrics_text}"))
    };
    assert_eq!(
        [
            get_metric_value("uringlog_request_seconds_count{api=\"Produce\"}"),
            get_metric_value("uringlog_failed_produces_total")
        ],
        [4.0, 1.0]
    );
    assert_eq!(
        [
            get_metric_value("uringlog_fetched_bytes_total"),
            get_metric_value(&format!("uringlog_partition_size_bytes{{{partition_labels}}}")) / 2.0
        ],
        [record_batch.len() as f64; 2]
    );
    assert_eq!(
        get_metric_value(&format!(
            r#"uringlog_group_lag{{group="x\"}} 1\n\\",{partition_labels}}}"#
        )),
        3.0
    );
    for series in [
        "uringlog_sync_seconds_sum",
        "uringlog_request_seconds_sum{api=\"Produce\"}",
        "uringlog_disk_free_bytes",
        "process_open_fds",
    ] {
        assert!(get_metric_value(series) > 0.0, "{series}");
    }
    let idle_streams = Vec::from_iter((0..100).map(|_| TcpStream::connect(address).unwrap()));
    assert_eq!(
        ["/healthz", "/readyz", "/"].map(|path| send_http_get(address, path)[9..12].to_string()),
        ["200", "200", "404"]
    );
    idle_streams[99].set_nonblocking(true).unwrap();
    assert!(
        idle_streams[99].peek(&mut [0]).is_err(),
        "the health checks waited for the idle connections to time out"
    );
}

#[test]
fn node_without_quorum_is_live_but_not_ready() {
    let directory = tempfile::tempdir().unwrap();
    let unresponsive_voter = TcpListener::bind("127.0.0.1:0").unwrap();
    let voters = format!("2@{}", unresponsive_voter.local_addr().unwrap());
    let properties = [
        ("listeners", "127.0.0.1:0"),
        ("metrics.listener", "127.0.0.1:0"),
        ("cluster.listener", "127.0.0.1:0"),
        ("controller.quorum.voters", &voters),
    ];
    let mut settings = Settings::new(properties).unwrap();
    settings.data_directory = directory.path().into();
    settings.temporary = true;
    let broker = Broker::start(settings).unwrap();
    let [liveness_response, readiness_response] =
        ["/healthz", "/readyz"].map(|path| send_http_get(broker.metrics_address().unwrap(), path));
    assert!(
        liveness_response.ends_with("ok\n")
            && readiness_response.starts_with("HTTP/1.1 503")
            && readiness_response.ends_with("it has not joined its cluster\n"),
        "{readiness_response}"
    );
}
