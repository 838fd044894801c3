//! The adapters on the card, and a step's rows sorted by them into the tiles of adapt.cu. The tiles lie in device
//! memory, so one graph serves any mix of adapters that has as many.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use half::f16;
use half::vec::HalfFloatVecExt;
use rayon::prelude::*;
use skein_model::engine::{AdapterKey, Batch, Capacity, Per};
use skein_model::{Adapter, Factors, Result};

use super::driver::{Address, Memory, Stream};

/// The most matmuls of one group that an adapter changes.
pub(super) const MAX_ADAPTATIONS: usize = 4;
const TILE_ROWS: usize = 16;

/// `Pair` of adapt.cu.
type Pair = [u64; 3];
/// `Tile` of adapt.cu: the address of the pairs, the count, and then the rows in 16 bits each.
type Tile = [u64; 6];

pub(super) struct Adapters {
    capacity: Capacity,
    loaded: HashMap<AdapterKey, Loaded>,
    /// What any of those changes. A step with adapters adapts all of these, so that its launches depend on no row.
    targets: BTreeSet<usize>,
    /// It is made with the first adapter, and is a part of the back end's overhead.
    workspace: Option<Workspace>,
    /// The step's tiles for its tokens, and as many for each window of the head. It is 0 in a step without adapters.
    tile_count: usize,
}

/// A [`Pair`] for each target, and then the factors.
struct Loaded {
    memory: Memory,
    targets: Vec<usize>,
}

struct Workspace {
    tiles: Memory,
    middle: Memory,
}

/// What a launch needs.
pub(super) struct Work {
    pub(super) tiles: Address,
    pub(super) tile_count: usize,
    pub(super) middle: Address,
    /// How many rows that has for each matmul.
    pub(super) middle_rows: usize,
}

impl Adapters {
    pub(super) fn new(capacity: Capacity) -> Self {
        Self { capacity, loaded: HashMap::new(), targets: BTreeSet::new(), workspace: None, tile_count: 0 }
    }

    pub(super) fn load(&mut self, stream: &Stream, key: AdapterKey, factors: &[Option<&Factors>]) -> Result<()> {
        if self.workspace.is_none() {
            let sections = 1 + self.capacity.logit_rows.div_ceil(Capacity::HEAD_ROWS);
            self.workspace = Some(Workspace {
                tiles: Memory::new(sections * padded(self.most_rows()) * size_of::<Tile>())?,
                middle: Memory::new(MAX_ADAPTATIONS * self.most_rows() * Adapter::MAX_RANK * size_of::<f32>())?,
            });
        }
        // The stage's streams stand still meanwhile.
        let halves: Vec<_> = factors.par_iter().map(|factors| factors.map(in_f16)).collect();
        let pairs_bytes = (factors.len() * size_of::<Pair>()).next_multiple_of(256);
        let values: usize = halves.iter().flatten().map(|(_, down, up)| down.len() + up.len()).sum();
        let memory = Memory::new(pairs_bytes + values * size_of::<f16>())?;

        let mut end = memory.address() + pairs_bytes as u64;
        let mut upload = |values: &[f16]| {
            let start = end;
            end += size_of_val(values) as u64;
            stream.upload(start, values).map(|()| start)
        };
        let mut pairs = vec![Pair::default(); factors.len()];
        let mut targets = Vec::new();
        for (target, own) in halves.iter().enumerate() {
            if let Some((rank, down, up)) = own {
                pairs[target] = [upload(down)?, upload(up)?, *rank as u64];
                targets.push(target);
            }
        }
        stream.upload(memory.address(), &pairs)?;
        self.targets.extend(&targets);
        self.loaded.insert(key, Loaded { memory, targets });
        Ok(())
    }

    /// The stream must have finished every step that used it.
    pub(super) fn unload(&mut self, key: AdapterKey) {
        self.loaded.remove(&key);
        self.targets = self.loaded.values().flat_map(|loaded| &loaded.targets).copied().collect();
    }

    pub(super) fn begin(&mut self, stream: &Stream, batch: &Batch<'_>) -> Result<()> {
        self.tile_count = 0;
        let Some(workspace) = self.workspace.as_ref().filter(|_| !batch.adapters.is_empty()) else { return Ok(()) };
        let address = |key: Option<AdapterKey>| self.loaded.get(&key?).map(|loaded| loaded.memory.address());
        let [tokens, logit_rows] = [Per::Token, Per::LogitRow]
            .map(|per| Vec::from_iter(batch.row_adapters(per).into_iter().map(|key| address(key).unwrap_or(0))));

        let mut sections = vec![tiles_of(&tokens)];
        sections.extend(logit_rows.chunks(Capacity::HEAD_ROWS).map(tiles_of));
        // Padding may add a window of the head that has no row.
        sections.resize(1 + self.capacity.logit_rows.div_ceil(Capacity::HEAD_ROWS), Vec::new());
        let tile_count = padded(sections.iter().fold(0, |most, tiles| tiles.len().max(most)));
        for tiles in &mut sections {
            tiles.resize(tile_count, Tile::default());
        }
        stream.upload(workspace.tiles.address(), &sections.concat())?;
        self.tile_count = tile_count;
        Ok(())
    }

    pub(super) fn change(&self, target: usize) -> bool {
        self.tile_count > 0 && self.targets.contains(&target)
    }

    pub(super) fn target_count(&self) -> usize {
        self.targets.len()
    }

    pub(super) fn tile_count(&self) -> usize {
        self.tile_count
    }

    /// For the window of the head that begins at that logit row, or else for the tokens.
    pub(super) fn work(&self, first_logit_row: Option<usize>) -> Option<Work> {
        let Workspace { tiles, middle } = self.workspace.as_ref()?;
        let section = first_logit_row.map_or(0, |first| 1 + first / Capacity::HEAD_ROWS);
        Some(Work {
            tiles: tiles.address() + (section * self.tile_count * size_of::<Tile>()) as u64,
            tile_count: self.tile_count,
            middle: middle.address(),
            middle_rows: self.most_rows(),
        })
    }

    fn most_rows(&self) -> usize {
        self.capacity.rows(Per::Token).max(self.capacity.rows(Per::LogitRow))
    }
}

/// A graph is recorded for each count of tiles, and an empty tile costs little.
fn padded(tiles: usize) -> usize {
    tiles.next_power_of_two()
}

/// Takes the address of each row's adapter, or 0.
fn tiles_of(adapters: &[Address]) -> Vec<Tile> {
    let mut by_adapter = BTreeMap::<Address, Vec<u16>>::new();
    for (row, &adapter) in adapters.iter().enumerate() {
        by_adapter.entry(adapter).or_default().push(row as u16);
    }
    let mut tiles = Vec::new();
    for (adapter, rows) in by_adapter {
        for rows in rows.chunks(TILE_ROWS) {
            let mut tile = [adapter, rows.len() as u64, 0, 0, 0, 0];
            bytemuck::cast_slice_mut(&mut tile[2..])[..rows.len()].copy_from_slice(rows);
            tiles.push(tile);
        }
    }
    tiles
}

/// The rank, `down` and `up`, as a `Pair` of adapt.cu has them. A weight beyond f16 saturates.
fn in_f16(factors: &Factors) -> (usize, Vec<f16>, Vec<f16>) {
    let rank = factors.rank().next_multiple_of(16);
    let mut down = factors.down.to_f32();
    down.resize(rank * factors.down.desc().shape[1], 0.);

    let outputs = factors.up.desc().shape[1];
    let mut up = vec![0.; outputs.next_multiple_of(32) * rank];
    for (index, row) in factors.up.to_f32().chunks(outputs).enumerate() {
        for (output, &value) in row.iter().enumerate() {
            up[output * rank + index] = value;
        }
    }
    let [down, up] = [down, up].map(|mut values| {
        values.iter_mut().for_each(|value| *value = value.clamp(-65_504., 65_504.));
        Vec::from_f32_slice(&values)
    });
    (rank, down, up)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_in_one_tile_of_its_own_adapter() {
        let adapters: Vec<Address> = (0..70).map(|row| [0, 512, 512, 1024][row % 4]).collect();
        let tiles = tiles_of(&adapters);
        assert_eq!(tiles.len(), 2 + 3 + 2);
        let mut found = Vec::new();
        for tile in &tiles {
            let rows: &[u16] = bytemuck::cast_slice(&tile[2..]);
            found.extend(rows[..tile[1] as usize].iter().map(|&row| (row, tile[0])));
        }
        found.sort_unstable();
        assert_eq!(found, (0..).zip(adapters).collect::<Vec<_>>());
    }
}
