//! Reads the next pieces of a stage's weights while the device takes in the last, so that the link and the device work
//! at once, and small tensors do not each wait for a round trip.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;

use skein_model::{MatrixSource, Result, Shape, Tensor, Weights};

/// The most that is read and not yet asked for. One of the largest pieces leaves room for the vectors around it.
const AHEAD_BYTES: usize = 3 * MatrixSource::PIECE_BYTES / 2;
const AHEAD_PIECES: usize = 32;

pub(crate) struct ReadAhead {
    weights: Arc<dyn Weights>,
    pieces: Mutex<Pieces>,
}

/// Those that have not been asked for, in about the order in which they will be.
struct Pieces {
    started: VecDeque<Arc<Piece>>,
    waiting: VecDeque<Arc<Piece>>,
}

struct Piece {
    name: String,
    rows: Range<usize>,
    /// As f32, which is the most that it can take.
    bytes: usize,
    tensor: OnceLock<Result<Tensor>>,
}

impl ReadAhead {
    pub(crate) fn new(weights: Arc<dyn Weights>, layers: Range<usize>) -> Self {
        let mut waiting = VecDeque::new();
        for (name, shape) in weights.shape().tensors(layers) {
            let columns = shape.get(1).copied().unwrap_or(1);
            for rows in MatrixSource::piece_rows(shape[0], columns) {
                let bytes = size_of::<f32>() * rows.len() * columns;
                waiting.push_back(Arc::new(Piece { name: name.clone(), rows, bytes, tensor: OnceLock::new() }));
            }
        }
        Self { weights, pieces: Mutex::new(Pieces { started: VecDeque::new(), waiting }) }
    }

    fn start_more(&self, pieces: &mut Pieces) {
        let mut bytes: usize = pieces.started.iter().map(|piece| piece.bytes).sum();
        while pieces.started.len() < AHEAD_PIECES
            && let Some(piece) = pieces.waiting.pop_front_if(|piece| bytes + piece.bytes <= AHEAD_BYTES)
        {
            bytes += piece.bytes;
            pieces.started.push_back(piece.clone());
            let weights = self.weights.clone();
            // If no thread can be had, the piece is read when it is asked for.
            let _ = thread::Builder::new().name("read-ahead".into()).spawn(move || drop(piece.read(&*weights)));
        }
    }
}

impl Weights for ReadAhead {
    fn shape(&self) -> &Shape {
        self.weights.shape()
    }

    fn read(&self, name: &str, rows: Range<usize>) -> Result<Tensor> {
        let mut pieces = self.pieces.lock().unwrap_or_else(PoisonError::into_inner);
        let piece = pieces.take(name, &rows);
        self.start_more(&mut pieces);
        drop(pieces);
        match piece {
            Some(piece) => piece.read(&*self.weights)?.rows(rows.start - piece.rows.start..rows.end - piece.rows.start),
            None => self.weights.read(name, rows),
        }
    }
}

impl Pieces {
    /// The piece that has those rows. It is kept until its last row is asked for.
    fn take(&mut self, name: &str, rows: &Range<usize>) -> Option<Arc<Piece>> {
        let has_them =
            |piece: &Piece| piece.name == name && piece.rows.start <= rows.start && rows.end <= piece.rows.end;
        for queue in [&mut self.started, &mut self.waiting] {
            if let Some(index) = queue.iter().position(|piece| has_them(piece)) {
                return if queue[index].rows.end == rows.end {
                    queue.remove(index)
                } else {
                    Some(queue[index].clone())
                };
            }
        }
        None
    }
}

impl Piece {
    /// The first caller reads it, and the other waits for that.
    fn read(&self, weights: &dyn Weights) -> Result<Tensor> {
        self.tensor.get_or_init(|| weights.read(&self.name, self.rows.clone())).clone()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use skein_model::engine::{Capacity, Plan};
    use skein_model::{Checkpoint, Version};

    use super::*;
    use crate::{BackendChoice, Device};

    struct Counted(Checkpoint, AtomicUsize);

    impl Weights for Counted {
        fn shape(&self) -> &Shape {
            self.0.shape()
        }

        fn read(&self, name: &str, rows: Range<usize>) -> Result<Tensor> {
            let tensor = self.0.read(name, rows)?;
            self.1.fetch_add(tensor.desc().shape.iter().product(), Relaxed);
            Ok(tensor)
        }
    }

    fn small(version: Version) -> Checkpoint {
        let shape = *Checkpoint::open(&format!("random:0.1b,layers=3,version={version}")).unwrap().shape();
        Checkpoint::random(Shape { width: 256, hidden: 256, vocab: 100, ..shape }).unwrap()
    }

    #[test]
    fn a_load_reads_every_value_once_and_leaves_no_piece_over() {
        let device = Device::open(BackendChoice::Cpu, 0).unwrap();
        for version in Version::ALL {
            for layers in [0..1, 1..3] {
                let counted = Arc::new(Counted(small(version), AtomicUsize::new(0)));
                let shape = *counted.shape();
                let weights = ReadAhead::new(counted.clone(), layers.clone());
                let plan = Plan::new(shape, layers.clone(), Capacity { slots: 1, tokens: 8, logit_rows: 8 }).unwrap();
                device.load(plan, None, &weights).unwrap();

                let pieces = weights.pieces.lock().unwrap();
                let left: Vec<_> = pieces.started.iter().chain(&pieces.waiting).map(|piece| &piece.name).collect();
                assert!(left.is_empty(), "{version}: {left:?}");
                let values: usize = shape.tensors(layers).iter().map(|(_, axes)| axes.iter().product::<usize>()).sum();
                assert_eq!(counted.1.load(Relaxed), values, "{version}");
            }
        }
    }

    #[test]
    fn it_keeps_within_its_bound_and_gives_what_was_asked_for_in_any_order() {
        let model = Arc::new(Checkpoint::open("random:1.5b").unwrap());
        let weights = ReadAhead::new(model.clone(), 1..3);
        for (name, rows) in [("blocks.2.att.key.weight", 5..9), ("blocks.1.ln1.bias", 0..2048), ("head.weight", 1..2)] {
            assert_eq!(weights.read(name, rows.clone()), model.read(name, rows));
            let started = &weights.pieces.lock().unwrap().started;
            assert!(started.len() > 1 && started.iter().map(|piece| piece.bytes).sum::<usize>() <= AHEAD_BYTES);
        }
    }
}
