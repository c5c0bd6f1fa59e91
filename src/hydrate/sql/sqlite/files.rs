//! Inspects a SQLite database's files and their locks, without taking a lock that would delay the application.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustix::process::{Flock, FlockOffsetType, FlockType, fcntl_getlk};

use crate::hydrate::sql::database::WriteTransaction;

/// Where a file has the byte that the writer locks, and the counter that each commit increments.
struct LockLayout {
    file_suffix: &'static str,
    lock_offset: u64,
    counter_offset: u64,
}

/// WAL mode's index file, and the database file in the other journal modes.
const LOCK_LAYOUTS: [LockLayout; 2] = [
    LockLayout { file_suffix: "-shm", lock_offset: 120, counter_offset: 8 },
    LockLayout { file_suffix: "", lock_offset: 0x4000_0001, counter_offset: 24 },
];

/// The header's read version, which is 2 in WAL mode.
const READ_VERSION_OFFSET: u64 = 19;
const WAL_READ_VERSION: u8 = 2;
/// Longer than a tick of the clock that file times come from.
const FILE_TIME_RESOLUTION: Duration = Duration::from_millis(20);

/// Closing any descriptor of a file releases all of the process's POSIX locks on it, including those of SQLite's own
/// connections. So a descriptor stays open until its file is deleted.
static OPEN_FILES: Mutex<Vec<File>> = Mutex::new(Vec::new());

fn append_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut text = path.as_os_str().to_owned();
    text.push(suffix);
    text.into()
}

fn inspect_file<T>(path: &Path, inspect: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
    let mut files = OPEN_FILES.lock();
    files.retain(|file| file.metadata().is_ok_and(|metadata| metadata.nlink() > 0));
    let expected = path.metadata()?;
    let is_same_file = |file: &&File| {
        file.metadata().is_ok_and(|actual| (actual.dev(), actual.ino()) == (expected.dev(), expected.ino()))
    };
    match files.iter().find(is_same_file) {
        Some(file) => inspect(file),
        None => inspect(files.push_mut(File::open(path)?)),
    }
}

/// Returns the transaction of another process that holds the write lock. `path` must be canonical.
pub fn find_writer(path: &Path) -> io::Result<Option<WriteTransaction>> {
    for layout in &LOCK_LAYOUTS {
        match inspect_file(&append_suffix(path, layout.file_suffix), |file| find_lock_holder(file, layout)) {
            Ok(None) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => return result,
        }
    }
    Ok(None)
}

/// There is one writer at a time, so the commit counter identifies its transaction.
fn find_lock_holder(file: &File, layout: &LockLayout) -> io::Result<Option<WriteTransaction>> {
    let mut counter = [0; 4];
    file.read_at(&mut counter, layout.counter_offset)?;
    let request = Flock {
        start: layout.lock_offset,
        length: 1,
        pid: None,
        typ: FlockType::ReadLock,
        offset_type: FlockOffsetType::Set,
    };
    let Some(lock) = fcntl_getlk(file, &request)? else { return Ok(None) };
    let name = match lock.pid {
        Some(pid) => format!("the write transaction of process {}", pid.as_raw_nonzero()),
        None => "the write transaction of another process".into(),
    };
    Ok(Some(WriteTransaction { id: hex::encode(counter), name, has_written: true }))
}

/// How to open a database without creating `-wal` and `-shm` files that its owner could not write.
pub enum AccessMode {
    /// The database is not in WAL mode, or new files would belong to its owner.
    Normal,
    /// The application has both files open.
    ReadOnlyIndex,
    /// No process has the database open. It is read without locks, which is valid only while that stays so.
    Immutable { modification_time: SystemTime },
}

impl AccessMode {
    pub fn select_for_user(path: &Path, user_id: u32) -> io::Result<AccessMode> {
        let metadata = path.metadata()?;
        let mut read_version = [0];
        inspect_file(path, |file| file.read_at(&mut read_version, READ_VERSION_OFFSET))?;
        // Under root, SQLite gives new files to the database's owner.
        if user_id == 0 || user_id == metadata.uid() || read_version[0] != WAL_READ_VERSION {
            return Ok(AccessMode::Normal);
        }
        if append_suffix(path, "-wal").exists() {
            return Ok(AccessMode::ReadOnlyIndex);
        }
        // After this pause, any write changes the modification time.
        std::thread::sleep(FILE_TIME_RESOLUTION);
        Ok(AccessMode::Immutable { modification_time: metadata.modified()? })
    }

    pub fn get_uri_parameter(&self) -> Option<&'static str> {
        match self {
            AccessMode::Normal => None,
            AccessMode::ReadOnlyIndex => Some("readonly_shm=1"),
            AccessMode::Immutable { .. } => Some("immutable=1"),
        }
    }

    /// Whether reads in this mode have seen every commit.
    pub fn is_valid(&self, path: &Path) -> bool {
        let AccessMode::Immutable { modification_time } = self else { return true };
        let is_unmodified =
            || path.metadata().and_then(|metadata| metadata.modified()).ok() == Some(*modification_time);
        !append_suffix(path, "-wal").exists() && is_unmodified()
    }
}
