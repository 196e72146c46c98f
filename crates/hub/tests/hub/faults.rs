//! Broken downloads.

use std::sync::mpsc;
use std::thread;

use crate::server::Fault::*;
use crate::*;

#[test]
fn one_call_recovers() {
    let cases: [(&[_], &[usize]); 8] = [
        (&[CutAfter(1000)], &[0, 1000]),
        (&[CutAfter(10); 7], &[0, 10, 20, 30, 40, 50, 60, 70]),
        (&[CutAfter(1000), IgnoreRange], &[0, 1000]),
        (&[CutAfter(1000), WrongRange], &[0, 1000, 0]),
        (&[CutAfter(1000), Status(416)], &[0, 1000, 0]),
        (&[CutAfter(1000), Status(503), Status(429)], &[0, 1000, 1000, 1000]),
        (&[FlipByte], &[0, 0]),
        (&[ExtraBytes], &[0, 0]),
    ];
    for (faults, offsets) in cases {
        let f = Fixture::new();
        f.server.state().faults.extend(faults);
        f.assert_gets_weights();
        assert_eq!(f.server.take_downloads(), offsets, "{faults:?}");
    }
}

#[test]
fn a_stall_times_out_and_resumes() {
    let mut f = Fixture::new();
    f.settings.stall_timeout = Duration::from_millis(500);
    f.server.state().faults.push_back(StallAfter(1000));
    f.assert_gets_weights();
    assert_eq!(f.server.take_downloads().last(), Some(&1000));
}

#[test]
fn retries_end_and_a_later_process_resumes() {
    let f = Fixture::new();
    f.server.state().faults.extend([CutAfter(1000)].into_iter().chain([CutAfter(0); 20]));
    assert!(matches!(f.repo().get_optional("model.bin", &mut |_| {}), Err(Error::Interrupted { .. })));
    assert_eq!(f.server.take_downloads(), [0, 1000, 1000, 1000, 1000]);
    assert_eq!(f.repo().cached("model.bin"), None);
    assert!(!f.weights_blob().exists());

    f.server.state().faults.clear();
    let mut updates = Vec::new();
    f.repo().get("model.bin", &mut |p| updates.push((p.done, p.total))).unwrap();
    assert_eq!(f.server.take_downloads(), [1000]);
    assert_eq!((updates[0], updates[updates.len() - 1]), ((1000, 400_000), (400_000, 400_000)));
    assert!(updates.is_sorted());
    f.assert_gets_weights();
}

#[test]
fn a_damaged_leftover_is_replaced() {
    for (length, offsets) in [(1000, &[1000, 0][..]), (400_000, &[0]), (500_000, &[0])] {
        let f = Fixture::new();
        write(f.weights_blob().with_extension("incomplete"), vec![7; length]);
        f.assert_gets_weights();
        assert_eq!(f.server.take_downloads(), offsets);
    }
}

#[test]
fn damaged_bytes_never_enter_the_cache() {
    for (file, fault) in [("model.bin", FlipByte), ("config.json", ExtraBytes)] {
        let f = Fixture::new();
        f.server.state().faults.extend([fault; 20]);
        assert!(matches!(read(&f.repo(), file), Err(Error::Corrupt { .. })));
        assert_eq!(f.repo().cached(file), None);
        assert_eq!(fs::read_dir(f.path("blobs")).unwrap().count(), 0);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_named() {
    let f = Fixture::new();
    fs::create_dir_all(f.path("blobs")).unwrap();
    std::os::unix::fs::symlink("/dev/full", f.weights_blob().with_extension("incomplete")).unwrap();
    assert!(matches!(read(&f.repo(), "model.bin"), Err(Error::DiskFull { .. })));
    assert_eq!(f.repo().cached("model.bin"), None);
}

/// The lock belongs to an open file, so threads contend for it just as processes do.
#[test]
fn a_second_downloader_waits_for_the_first() {
    let f = Fixture::new();
    let (is_waiting, waiting) = mpsc::channel();
    thread::scope(|scope| {
        let mut second = Some(|| f.repo().get("model.bin", &mut |_| is_waiting.send(()).unwrap()).unwrap().unwrap());
        // Progress is reported under the lock, so the second starts while the first holds it.
        let mut start_second = |_: antiphon_hub::Progress| {
            if let Some(second) = second.take() {
                scope.spawn(second);
                waiting.recv().unwrap();
            }
        };
        f.repo().get("model.bin", &mut start_second).unwrap();
    });
    f.assert_gets_weights();
    assert_eq!(f.server.take_downloads(), [0]);
}
