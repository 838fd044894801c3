//! Pieces of weights on the worker's disk, so that a restart fetches nothing.
//!
//! A file holds a piece's raw bytes and is named by its hash, against which it is checked at every read. Nothing here is
//! ever needed: a file that is missing, damaged or cannot be written only means another fetch. Workers may share a folder.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use skein_model::{MatrixSource, Tensor};
use skein_proto::cluster::{Assembler, TensorChunk, TensorHeader};

/// The version is that of the files' format.
const SUBFOLDER: &str = "weights-v1";

pub struct Cache {
    folder: PathBuf,
    limit: u64,
    /// The bytes that may still be written before the folder is counted again.
    room: Mutex<u64>,
    has_warned: AtomicBool,
}

impl Cache {
    /// A cache of at most `limit` bytes below `folder`, which is made when it is first needed.
    pub fn new(folder: &Path, limit: u64) -> Self {
        Self { folder: folder.join(SUBFOLDER), limit, room: Mutex::new(0), has_warned: AtomicBool::new(false) }
    }

    pub(crate) fn get(&self, header: TensorHeader, hash: &[u8]) -> Option<Tensor> {
        let (file, mut bytes) = (File::open(self.path(hash)).ok()?, Vec::new());
        (&file).take(MatrixSource::PIECE_BYTES as u64).read_to_end(&mut bytes).ok()?;
        let _ = file.set_modified(SystemTime::now());
        let whole = TensorChunk { header: Some(header), data: bytes.into() };
        Assembler::new(MatrixSource::PIECE_BYTES).push(whole).ok()?.filter(|tensor| tensor.hash() == hash)
    }

    pub(crate) fn put(&self, tensor: &Tensor, hash: &[u8]) {
        if let Err(error) = self.write(tensor.bytes(), &self.path(hash))
            && !self.has_warned.swap(true, Relaxed)
        {
            tracing::warn!("cannot cache weights in {:?}: {error}", self.folder);
        }
    }

    fn write(&self, bytes: &[u8], path: &Path) -> io::Result<()> {
        let size = bytes.len() as u64;
        if size > self.limit {
            return Ok(());
        }
        fs::create_dir_all(&self.folder)?;
        // The lock is held until the file is there, so that the next count of the folder finds it.
        let mut room = self.room.lock().unwrap_or_else(PoisonError::into_inner);
        if *room < size {
            *room = self.make_room(size)?;
        }
        *room -= size;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(bytes)?;
        Ok(file.persist(path).map(drop)?)
    }

    /// Deletes the files that were used longest ago until `size` fits, and gives the room that may be used.
    fn make_room(&self, size: u64) -> io::Result<u64> {
        let describe = |entry: fs::DirEntry| {
            Some((entry.metadata().ok()?.modified().ok()?, entry.metadata().ok()?.len(), entry.path()))
        };
        let mut files: Vec<_> = fs::read_dir(&self.folder)?.flatten().filter_map(describe).collect();
        files.sort_unstable_by(|a, b| b.cmp(a));
        let mut used: u64 = files.iter().map(|(_, size, _)| size).sum();
        while used + size > self.limit
            && let Some((_, freed, path)) = files.pop()
        {
            // Another worker may have been quicker.
            let _ = fs::remove_file(path);
            used -= freed;
        }
        // Others write here too, so count again before long.
        Ok(((self.limit - used) / 16).max(size))
    }

    fn path(&self, hash: &[u8]) -> PathBuf {
        self.folder.join(hash.iter().take(32).map(|byte| format!("{byte:02x}")).collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(value: f32) -> Tensor {
        Tensor::from_f32("piece", &[100], vec![value; 100]).unwrap()
    }

    #[test]
    fn stays_within_its_limit_by_dropping_the_least_recently_used() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path(), 1300);
        let get = |value| cache.get(piece(value).desc().into(), &piece(value).hash());
        for (value, age) in [(1., 30), (2., 20), (3., 10)] {
            cache.put(&piece(value), &piece(value).hash());
            let written = SystemTime::now() - std::time::Duration::from_secs(age);
            File::open(cache.path(&piece(value).hash())).unwrap().set_modified(written).unwrap();
        }
        assert_eq!(get(1.), Some(piece(1.)));
        cache.put(&piece(4.), &piece(4.).hash());
        assert_eq!([1., 2., 3., 4.].map(|value| get(value).is_some()), [true, false, true, true]);
    }

    /// The name and the content of a file of the first version, which later releases must still find.
    #[test]
    fn reads_a_file_of_version_1() {
        let (folder, one) = (tempfile::tempdir().unwrap(), Tensor::from_f32("one", &[1], vec![1.]).unwrap());
        fs::create_dir(folder.path().join("weights-v1")).unwrap();
        fs::write(
            folder.path().join("weights-v1/97d5ece6ae24faaa652f8ab8e8ef612efbf0046e3970c0ebf6cdbc2316fdf292"),
            [0, 0, 0x80, 0x3f],
        )
        .unwrap();
        assert_eq!(Cache::new(folder.path(), 99).get(one.desc().into(), &one.hash()), Some(one));
    }
}
