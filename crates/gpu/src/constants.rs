//! A model's weights, tables and vectors on the device.

use std::ops::Range;

use antiphon_graph::{
    Error, Index, Plan, Precision,
    plan::{Step, TableId},
};

use crate::{
    device::{Device, allocate, upload},
    kernels::packed::{BLOCK, is_scaled, octet_words},
    pack::pack,
    parallel,
};

/// Roughly the values that one thread packs and uploads at a time.
const PIECE_VALUES: usize = 1 << 19;

/// The format of what is read a row at a time or written by kernels: tables and caches.
pub fn float_format(model: Precision) -> Precision {
    if model == Precision::F32 { Precision::F32 } else { Precision::Bf16 }
}

/// Tables of positions stay exact. They are small, and Whisper adds one to a much fainter signal, which rounding
/// the table would bury.
pub fn table_format(plan: &Plan, table: TableId, model: Precision) -> Precision {
    let mut steps = plan.programs.iter().flat_map(|program| &program.steps);
    let by_position = steps
        .any(|(_, step)| matches!(step, Step::Lookup { tables, .. } if tables.contains(&(table, Index::Position))));
    if by_position { Precision::F32 } else { float_format(model) }
}

pub struct Matrix<D: Device> {
    pub values: D::Buffer,
    /// Empty unless the format has scales.
    pub scales: D::Buffer,
}

/// Each list is indexed like the plan's own.
pub struct Constants<D: Device> {
    pub weights: Vec<Matrix<D>>,
    pub tables: Vec<Matrix<D>>,
    /// Padded with zeros to whole blocks.
    pub vectors: Vec<D::Buffer>,
}

type ReadRow<'a> = dyn Fn(usize, &mut [f32]) + Sync + 'a;

/// A weight or a table, in the order of its packed rows.
struct Rows<'a> {
    count: usize,
    depth: usize,
    format: Precision,
    read: Box<ReadRow<'a>>,
    /// Lets go of the file pages behind some packed rows.
    release: Box<dyn Fn(Range<usize>) + Sync + 'a>,
}

impl Rows<'_> {
    fn padded_depth(&self) -> usize {
        self.depth.next_multiple_of(BLOCK)
    }

    /// The words of values and of scales that come before `row`.
    fn words_before(&self, row: usize) -> (usize, usize) {
        let values = row * self.padded_depth();
        (values / 8 * octet_words(self.format), if is_scaled(self.format) { values.div_ceil(2 * BLOCK) } else { 0 })
    }

    /// Each starts at an even row, so that it shares neither a word of scales nor a gate with another.
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        let step = PIECE_VALUES.div_ceil(self.padded_depth()).next_multiple_of(2);
        (0..self.count).step_by(step).map(move |start| start..self.count.min(start + step))
    }

    fn upload<D: Device>(&self, device: &D, piece: Range<usize>, matrix: &Matrix<D>) -> Result<(), Error> {
        let mut values = vec![0.0; piece.len() * self.padded_depth()];
        for (row, values) in piece.clone().zip(values.chunks_mut(self.padded_depth())) {
            (self.read)(row, &mut values[..self.depth]);
        }
        let (packed, (values_at, scales_at)) = (pack(&values, self.format), self.words_before(piece.start));
        device.write(&matrix.values, values_at, &packed.words)?;
        device.write(&matrix.scales, scales_at, &packed.scales)?;
        (self.release)(piece);
        Ok(())
    }
}

impl<D: Device> Constants<D> {
    pub fn upload(device: &D, plan: &Plan, precision: Precision) -> Result<Self, Error> {
        let weights = plan.weights.iter().map(|weight| {
            // Gates alternate with their values.
            let (matrix, group) = (&weight.matrix, if weight.gated { 2 } else { 1 });
            let width = matrix.rows() / group;
            Rows {
                count: matrix.rows(),
                depth: matrix.depth(),
                format: weight.precision(precision),
                read: Box::new(move |row, out| matrix.read_row(row % group * width + row / group, out)),
                release: Box::new(move |rows| {
                    for first in (0..group).map(|part| part * width) {
                        matrix.release(first + rows.start / group..first + rows.end / group);
                    }
                }),
            }
        });
        let tables = plan.tables.iter().enumerate().map(|(id, table)| Rows {
            count: table.shape()[0],
            depth: table.row_len(),
            format: table_format(plan, TableId(id), precision),
            read: Box::new(|row, out| table.read(row * out.len(), out)),
            release: Box::new(|rows| table.release(rows)),
        });
        let all: Vec<_> = weights.chain(tables).collect();

        let empty = |rows: &Rows| {
            let (values, scales) = rows.words_before(rows.count);
            Ok(Matrix { values: allocate(device, values)?, scales: allocate(device, scales)? })
        };
        let mut matrices = all.iter().map(empty).collect::<Result<Vec<_>, Error>>()?;
        let pieces: Vec<_> =
            all.iter().enumerate().flat_map(|(at, rows)| rows.pieces().map(move |piece| (at, piece))).collect();
        parallel::map(&pieces, |(at, piece)| all[*at].upload(device, piece.clone(), &matrices[*at]))?;

        let vectors = plan.vectors.iter().map(|vector| {
            let mut padded = vector.clone();
            padded.resize(vector.len().next_multiple_of(BLOCK), 0.0);
            upload(device, bytemuck::cast_slice(&padded))
        });
        let tables = matrices.split_off(plan.weights.len());
        Ok(Self { weights: matrices, tables, vectors: vectors.collect::<Result<_, _>>()? })
    }
}
