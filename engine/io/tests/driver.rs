//! Tests that the io_uring and plain back ends behave identically.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use uringlog_io::*;

fn for_each_backend(run_test: impl Fn(&mut Io)) {
    let (detected_backend, _) = Backend::detect();
    let backends = [(detected_backend, true), (Backend::Plain, true), (Backend::Plain, false)];
    for (backend, allows_helper_threads) in backends {
        println!("{backend}, helper threads: {allows_helper_threads}");
        run_test(
            &mut Io::new(IoOptions { allows_helper_threads, ..IoOptions::new(backend) }).unwrap(),
        );
    }
}

fn execute_op(io: &mut Io, op: Op) -> std::io::Result<OpOutput> {
    io.submit(7, op);
    let mut completions = Vec::new();
    while completions.is_empty() {
        io.poll(None, &mut completions).unwrap();
    }
    assert_eq!((completions.len(), completions[0].token), (1, 7));
    completions.remove(0).result
}

fn connect_socket_pair(io: &mut Io) -> (Socket, TcpStream) {
    let listener = Socket::listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let client_stream = TcpStream::connect(listener.local_address().unwrap()).unwrap();
    let Ok(OpOutput::Socket(server_socket)) = execute_op(io, Op::Accept { listener }) else {
        panic!("the accept failed")
    };
    (server_socket, client_stream)
}

fn generate_random_bytes(length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes.into()
}

fn create_file(io: &mut Io, bytes: &Bytes) -> File {
    let temporary_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&temporary_file, bytes).unwrap();
    block_on(io, async |disk| disk.open(temporary_file.path(), OpenMode::Read).await)
        .unwrap()
        .unwrap()
}

#[test]
fn write_exceeding_the_iovec_limit_writes_all_chunks() {
    for_each_backend(|io| {
        let directory = tempfile::tempdir().unwrap();
        let chunks: Vec<_> = (0..3000).map(|index| generate_random_bytes(index % 50)).collect();
        let job = async |disk: &Disk| {
            let file = disk.open(&directory.path().join("a"), OpenMode::Create).await?;
            disk.write_chunks(&file, 5, chunks.clone().into()).await?;
            disk.sync(&file).await?;
            disk.read(&file, 5, 1 << 20).await
        };
        assert_eq!(block_on(io, job).unwrap().unwrap(), chunks.concat());
    });
}

#[test]
fn direct_dsync_write_counts_as_a_sync_and_never_runs_inline() {
    for_each_backend(|io| {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = directory.path().join("a");
        let open_file = async |disk: &Disk| disk.open(&path, OpenMode::CreateDirectDsync).await;
        let file = block_on(io, open_file).unwrap().unwrap();
        let mut buffer = allocate_aligned_buffer(DIRECT_ALIGNMENT);
        buffer.extend_from_slice(&generate_random_bytes(DIRECT_ALIGNMENT));
        let bytes = buffer.freeze();
        let initial_counters = io.counters();
        execute_op(io, Op::Write(FileWrite::new(file, 0, [bytes.clone()].into()))).unwrap();
        assert_eq!(std::fs::read(&path).unwrap(), bytes);
        assert_eq!(io.counters().sync_count, initial_counters.sync_count + 1);
        if io.backend() == Backend::Ring {
            assert_eq!(io.counters().plain_write_bytes, initial_counters.plain_write_bytes);
        }
    });
}

#[test]
fn computation_uses_another_thread_only_if_helper_threads_are_allowed() {
    for backend in [Backend::detect().0, Backend::Plain] {
        for allows_helper_threads in [false, true] {
            let options = IoOptions { allows_helper_threads, ..IoOptions::new(backend) };
            let get_thread_id =
                async |disk: &Disk| disk.compute(|| std::thread::current().id()).await;
            let thread_id = block_on(&mut Io::new(options).unwrap(), get_thread_id).unwrap();
            assert_eq!(thread_id != std::thread::current().id(), allows_helper_threads);
        }
    }
}

#[test]
#[should_panic = "the computation failed"]
fn panic_in_a_computation_resumes_in_its_job() {
    let options = IoOptions { allows_helper_threads: true, ..IoOptions::new(Backend::Plain) };
    let run_job = async |disk: &Disk| disk.compute::<()>(|| panic!("the computation failed")).await;
    block_on(&mut Io::new(options).unwrap(), run_job).unwrap();
}

#[test]
fn entries_can_be_created_renamed_and_removed() {
    for_each_backend(|io| {
        let root_directory = tempfile::tempdir().unwrap();
        let directory = root_directory.path().join("d");
        let old_path = directory.join("old");
        let new_path = directory.join("new");
        let job = async |disk: &Disk| {
            disk.create_directory(&directory).await?;
            let file = disk.open(&old_path, OpenMode::Overwrite).await?;
            disk.truncate(&file, 9).await?;
            disk.rename(&old_path, &new_path).await?;
            disk.sync_directory(&directory).await?;
            assert_eq!(disk.list_directory(&directory).await?, ["new"]);
            assert_eq!(
                (disk.get_file_size(&old_path).await?, disk.get_file_size(&new_path).await?),
                (None, Some(9))
            );
            let open_error = disk.open(&old_path, OpenMode::ReadWrite).await.unwrap_err();
            assert!(
                open_error.kind() == ErrorKind::NotFound
                    && open_error.to_string().contains("d/old")
            );
            disk.remove_file(&new_path).await?;
            disk.close(file.clone()).await?;
            assert_eq!(disk.read(&file, 0, 99).await?.len(), 9);
            disk.close(file).await?;
            disk.remove_directory(&directory).await?;
            disk.list_directory(root_directory.path()).await
        };
        assert!(block_on(io, job).unwrap().unwrap().is_empty());
    });
}

#[test]
fn jobs_exceeding_the_ring_capacity_all_complete() {
    for_each_backend(|io| {
        let bytes = generate_random_bytes(10_000);
        let file = create_file(io, &bytes);
        let job = async |disk: &Disk, position| {
            disk.read(&file, position, 1).await.unwrap()[0] == bytes[position as usize]
        };
        assert_eq!(run_jobs(io, 10_000, 0..10_000, job).unwrap(), [true; 10_000]);
    });
}

#[test]
fn memory_and_file_slices_arrive_in_order_and_large_slices_are_not_copied() {
    for_each_backend(|io| {
        let file_contents = generate_random_bytes(24 << 20);
        let file = create_file(io, &file_contents);
        let (socket, mut client_stream) = connect_socket_pair(io);
        let mut send_queue = SendQueue::default();
        let mut expected = Vec::new();
        let slice_cases =
            [(1, 100, true), (7, 9 << 20, true), (3, 100, false), (9, 20 << 20, false)];
        for (position, length, is_likely_cached) in slice_cases {
            let header = generate_random_bytes(position * 1000);
            expected.extend_from_slice(&header);
            expected.extend_from_slice(&file_contents[position..position + length]);
            send_queue.push(header);
            let position = position as u64;
            send_queue.push_file(FileSlice {
                file: file.clone(),
                position,
                length,
                is_likely_cached,
            });
        }
        let reader_thread = std::thread::spawn(move || {
            let mut received_bytes = Vec::new();
            client_stream.read_to_end(&mut received_bytes).map(|_| received_bytes).unwrap()
        });
        execute_op(io, Op::Send { socket, send_queue }).unwrap();
        assert!(reader_thread.join().unwrap() == expected);
        assert_eq!(io.counters().zero_copy_send_bytes, (29 << 20) + 100);
        assert_eq!(io.counters().read_bytes, 100);
    });
}

#[test]
fn slice_past_the_end_of_its_file_is_an_error() {
    for_each_backend(|io| {
        for is_likely_cached in [true, false] {
            let file = create_file(io, &generate_random_bytes(10));
            let (socket, _client) = connect_socket_pair(io);
            let mut send_queue = SendQueue::default();
            send_queue.push_file(FileSlice { file, position: 0, length: 20, is_likely_cached });
            let error = execute_op(io, Op::Send { socket, send_queue }).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidData);
        }
    });
}

#[test]
fn receive_appends_to_the_buffer_then_reports_eof() {
    for_each_backend(|io| {
        let (socket, mut client_stream) = connect_socket_pair(io);
        client_stream.write_all(b"tail!").unwrap();
        drop(client_stream);
        let mut buffer = BytesMut::with_capacity(64);
        buffer.extend_from_slice(b"head ");
        let receive_result =
            execute_op(io, Op::Receive { socket: socket.clone(), buffer, max_bytes: 4 });
        let Ok(OpOutput::Bytes(buffer)) = receive_result else { panic!("the receive failed") };
        assert_eq!(&buffer[..], b"head tail");
        let receive_result =
            execute_op(io, Op::Receive { socket: socket.clone(), buffer, max_bytes: 64 });
        let Ok(OpOutput::Bytes(buffer)) = receive_result else { panic!("the receive failed") };
        assert_eq!(&buffer[..], b"head tail!");
        let error = execute_op(io, Op::Receive { socket, buffer, max_bytes: 64 }).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
    });
}

#[test]
fn dropping_the_driver_closes_a_socket_with_a_pending_receive() {
    let (backend, _) = Backend::detect();
    let mut io =
        Io::new(IoOptions { allows_helper_threads: true, ..IoOptions::new(backend) }).unwrap();
    let (socket, mut client_stream) = connect_socket_pair(&mut io);
    io.submit(1, Op::Receive { socket, buffer: BytesMut::with_capacity(8), max_bytes: 8 });
    io.poll(Some(Duration::from_micros(100)), &mut Vec::new()).unwrap();
    drop(io);
    assert_eq!(client_stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn mailbox_preserves_order_when_full_and_notifies_the_receiver() {
    for_each_backend(|io| {
        let (_, mut mailboxes) = create_mailboxes::<u32>(2).unwrap();
        let mut receiver = mailboxes.remove(1);
        let mut sender = mailboxes.remove(0);
        let mut sent_count = 0;
        while sender.flush() {
            sender.send(1, sent_count);
            sent_count += 1;
        }
        let sender_thread = std::thread::spawn(move || {
            for message in sent_count..20_000 {
                sender.send(1, message);
                while !sender.flush() {}
            }
        });
        let mut received_messages = Vec::new();
        while received_messages.len() < 20_000 {
            if receiver.try_sleep() {
                execute_op(io, Op::Wait { notifier: receiver.notifier() }).unwrap();
            }
            receiver.mark_running();
            received_messages.extend(receiver.receive().into_iter().flatten());
        }
        sender_thread.join().unwrap();
        assert!(received_messages.into_iter().eq(0..20_000));
    });
}

#[test]
fn blocked_io_uring_falls_back_to_plain_with_a_reason() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    let detect_backend = || {
        let syscall_rules = [(libc::SYS_io_uring_setup, Vec::new())].into();
        let deny_action = SeccompAction::Errno(libc::EPERM as u32);
        let arch = std::env::consts::ARCH.try_into().unwrap();
        let seccomp_filter =
            SeccompFilter::new(syscall_rules, SeccompAction::Allow, deny_action, arch).unwrap();
        seccompiler::apply_filter(&BpfProgram::try_from(seccomp_filter).unwrap()).unwrap();
        Backend::detect()
    };
    let (backend, reason) = std::thread::spawn(detect_backend).join().unwrap();
    assert_eq!(backend, Backend::Plain);
    assert!(reason.unwrap().contains("seccomp"));
}

#[test]
fn ring_backend_is_selected_when_the_kernel_supports_it() {
    let is_supported =
        io_uring::IoUring::new(8).is_ok_and(|ring| ring.params().is_feature_linked_file());
    let (backend, reason) = Backend::detect();
    assert!(!is_supported || backend == Backend::Ring, "{reason:?}");
}

#[test]
fn backend_selection_does_not_interrupt_the_caller() {
    let (mut socket, _peer) = std::os::unix::net::UnixStream::pair().unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    Backend::select_backend();
    assert_eq!(socket.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn direct_read_returns_any_unaligned_range_up_to_the_end_of_the_file() {
    let contents = generate_random_bytes(20_001);
    // The build directory is on a disk, whereas /tmp may be a tmpfs without O_DIRECT.
    let temporary_file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(&temporary_file, &contents).unwrap();
    for_each_backend(|io| {
        let read_ranges = async |disk: &Disk| {
            let file = disk.open(temporary_file.path(), OpenMode::ReadDirect).await.unwrap();
            for range in [0..1, 4095..4097, 4096..12_288, 7..30_000, 20_001..20_050, 30_000..30_001]
            {
                let bytes = disk.read(&file, range.start as u64, range.len()).await.unwrap();
                let expected = range.start.min(contents.len())..range.end.min(contents.len());
                assert!(bytes == contents[expected], "range {range:?}");
            }
        };
        block_on(io, read_ranges).unwrap();
    });
}
