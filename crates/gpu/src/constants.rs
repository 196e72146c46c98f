//! A model's weights, tables and vectors on the device.

use std::ops::Range;

use antiphon_graph::{Error, Matrix, Plan, plan::WeightId};
use antiphon_weights::BLOCK;

use crate::{
    device::{Device, allocate_matrices, upload},
    pack::Unpacked,
    parallel,
    storage::Storage,
};

/// Roughly the values that one thread packs and uploads at a time.
const PIECE_VALUES: usize = 1 << 19;

/// A matrix on its way to word `at` of a buffer.
pub struct Transfer<'a, D: Device> {
    from: Unpacked,
    buffer: &'a D::Buffer,
    at: usize,
}

impl<'a, D: Device> Transfer<'a, D> {
    pub fn expert(
        plan: &Plan,
        storage: &Storage,
        id: WeightId,
        expert: usize,
        buffer: &'a D::Buffer,
        at: usize,
    ) -> Self {
        let (matrix, stack) = (plan.weights[id.0].expert(expert), storage.stack(id));
        Self { from: Unpacked { matrix, packing: stack.packing, gated: stack.gated }, buffer, at }
    }

    /// Each starts at an even bundle, so that it parts no gate from its value.
    fn pieces(&self) -> impl Iterator<Item = (&Self, Range<usize>)> {
        let (packing, count) = (self.from.packing, self.from.packing.bundles());
        let step = PIECE_VALUES.div_ceil(8 * packing.octets() * packing.bundle()).next_multiple_of(2);
        (0..count).step_by(step).map(move |start| (self, start..count.min(start + step)))
    }

    /// Packs and uploads them all, in parallel.
    pub fn run(device: &D, transfers: &[Self]) -> Result<(), Error> {
        let pieces: Vec<_> = transfers.iter().flat_map(Self::pieces).collect();
        let send = |(transfer, bundles): &(&Self, Range<usize>)| {
            let (starts, packed) = (transfer.from.packing.starts(bundles.start), transfer.from.pack(bundles.clone())?);
            starts
                .iter()
                .zip(&packed)
                .try_for_each(|(start, words)| device.write(transfer.buffer, transfer.at + start, words))
        };
        parallel::map(&pieces, send).map(drop)
    }
}

/// The weights of `plan` from number `first` on. Those that live in the pool have no buffer.
pub fn upload_weights<D: Device>(
    device: &D,
    plan: &Plan,
    storage: &Storage,
    first: usize,
) -> Result<Vec<Option<D::Buffer>>, Error> {
    let ids = (first..plan.weights.len()).map(WeightId);
    let size = |id: WeightId| (storage.stack(id).experts, storage.stack(id).packing.words());
    let allocate =
        |id| (!storage.is_pooled(id)).then(|| allocate_matrices(device, size(id).0 * size(id).1)).transpose();
    let buffers = ids.clone().map(allocate).collect::<Result<Vec<_>, _>>()?;
    let mut transfers = Vec::new();
    for (id, buffer) in ids.zip(&buffers).filter_map(|(id, buffer)| Some((id, buffer.as_ref()?))) {
        let (experts, words) = size(id);
        transfers
            .extend((0..experts).map(|expert| Transfer::expert(plan, storage, id, expert, buffer, expert * words)));
    }
    Transfer::run(device, &transfers)?;
    Ok(buffers)
}

/// Each list is indexed like the plan's own.
pub struct Constants<D: Device> {
    pub weights: Vec<Option<D::Buffer>>,
    /// Those that are tied to a weight have no buffer.
    pub tables: Vec<Option<D::Buffer>>,
    /// Padded with zeros to whole blocks.
    pub vectors: Vec<D::Buffer>,
}

impl<D: Device> Constants<D> {
    pub fn upload(device: &D, plan: &Plan, storage: &Storage) -> Result<Self, Error> {
        let own = storage.tables.iter().map(|table| table.tied.is_none().then_some(table.packing));
        let allocated =
            own.map(|packing| packing.map(|packing| allocate_matrices(device, packing.words())).transpose());
        let tables = allocated.collect::<Result<Vec<_>, _>>()?;
        let weights = upload_weights(device, plan, storage, 0)?;
        let transfer = |id: usize| {
            let (matrix, packing) = (Matrix::new(plan.tables[id].clone()), storage.tables[id].packing);
            Some(Transfer { from: Unpacked { matrix, packing, gated: false }, buffer: tables[id].as_ref()?, at: 0 })
        };
        Transfer::run(device, &(0..tables.len()).filter_map(transfer).collect::<Vec<_>>())?;

        let vectors = plan.vectors.iter().map(|vector| {
            let mut padded = vector.clone();
            padded.resize(vector.len().next_multiple_of(BLOCK), 0.0);
            upload(device, bytemuck::cast_slice(&padded))
        });
        Ok(Self { weights, tables, vectors: vectors.collect::<Result<_, _>>()? })
    }
}
