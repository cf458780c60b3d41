//! Benchmarks recording and scraping metrics. An overhead of 1% is below the noise of an end-to-end
//! run, so each operation is timed in isolation.

use std::hint::black_box;
use std::io::{self, Write};
use std::net::TcpStream;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use nix::time::ClockId;
use uringlog_broker::{Broker, Settings};
use uringlog_io::DurationHistogram;
use uringlog_storage::TopicOptions;

fn bench_request_recording(criterion: &mut Criterion) {
    let mut histogram = DurationHistogram::default();
    let mut now = Duration::from_secs(1);
    criterion.bench_function("count one request", |bencher| {
        bencher.iter(|| {
            now += Duration::from_nanos(1);
            black_box(&mut histogram)
                .record(black_box(now) - black_box(Duration::from_millis(999)), 1);
        })
    });
}

/// Benchmarks a `/metrics` scrape of 1,000 partitions, in process CPU time including the HTTP
/// client.
fn bench_scrape(criterion: &mut Criterion) {
    let data_directory = tempfile::tempdir().unwrap();
    let mut settings =
        Settings::new([("listeners", "127.0.0.1:0"), ("metrics.listener", "127.0.0.1:0")]).unwrap();
    settings.data_directory = data_directory.path().into();
    settings.temporary = true;
    let broker = Broker::start(settings).unwrap();
    broker.topic("t", &TopicOptions::default().partitions(1000)).unwrap();
    let read_cpu_time = || Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now().unwrap());
    let mut benchmark_group = criterion.benchmark_group("scrape");
    benchmark_group
        .sampling_mode(SamplingMode::Flat)
        .sample_size(10)
        .warm_up_time(Duration::from_millis(20))
        .measurement_time(Duration::from_millis(100));
    benchmark_group.bench_function("1,000 partitions", |bencher| {
        bencher.iter_custom(|iteration_count| {
            let start_cpu_time = read_cpu_time();
            for _ in 0..iteration_count {
                let mut stream = TcpStream::connect(broker.metrics_address().unwrap()).unwrap();
                stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
                assert!(io::copy(&mut stream, &mut io::sink()).unwrap() > 100_000);
            }
            read_cpu_time() - start_cpu_time
        })
    });
}

criterion_group!(benches, bench_request_recording, bench_scrape);
criterion_main!(benches);
