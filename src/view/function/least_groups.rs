//! Gathers the least rows of each group. Most rows are ruled out by their rank, and never encoded.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, LargeBinaryArray, UInt32Array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{SortOptions, take_arrays};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::error::Result;
use datafusion::logical_expr::EmitTo;
use itertools::Itertools;

use super::least_rows::{Depth, LeastRows};
use super::ranks::{LeastRanks, ranks_of, tell_values, values_of};
use super::totals::{Totals, passes};

#[derive(Debug)]
pub(super) struct Groups {
    /// The type and the order of the first argument.
    first: (DataType, SortOptions),
    skips_nulls: bool,
    depth: Depth,
    converter: RowConverter,
    rows: Vec<LeastRows>,
    /// Where a rank tells the whole row, each group's other rows. They take a tenth of the time.
    ranked: Option<Vec<LeastRanks>>,
    /// For each group, the greatest rank that can change it.
    bounds: Vec<i64>,
    heap_bytes: usize,
}

impl Groups {
    pub fn new(
        columns: &[(DataType, SortOptions)],
        skips_nulls: bool,
        depth: Depth,
    ) -> Result<Self> {
        let is_ranked = depth == Depth::ONE && matches!(columns, [(kind, _)] if tell_values(kind));
        Ok(Self {
            first: columns[0].clone(),
            skips_nulls,
            depth,
            converter: converter(columns)?,
            rows: vec![],
            ranked: is_ranked.then(Vec::new),
            bounds: vec![],
            heap_bytes: 0,
        })
    }

    fn change(&mut self, group: usize, change: impl FnOnce(&mut LeastRows, Depth)) {
        let rows = &mut self.rows[group];
        self.heap_bytes -= rows.heap_bytes();
        change(rows, self.depth);
        self.heap_bytes += rows.heap_bytes();
        self.bounds[group] = self.bounds[group].min(rows.greatest_rank());
    }
}

impl Totals for Groups {
    fn resize(&mut self, count: usize) {
        self.rows.resize_with(count, LeastRows::default);
        self.ranked.iter_mut().for_each(|ranked| ranked.resize(count, LeastRanks::NONE));
        self.bounds.resize(count, i64::MAX);
    }

    fn add(
        &mut self,
        arguments: &[ArrayRef],
        group_of: impl Fn(usize) -> usize,
        filter: Option<&BooleanArray>,
    ) -> Result<()> {
        let ranks = ranks_of(&arguments[0], self.first.1)?;
        let (nulls, mut chosen) = (arguments[0].nulls().filter(|_| self.skips_nulls), Vec::new());
        // Which rows are near enough cannot be foreseen, so this first pass has no branch.
        let (mut near, mut count) = (vec![0; ranks.len()], 0);
        for (row, rank) in ranks.iter().enumerate() {
            near[count] = row;
            count += usize::from(*rank <= self.bounds[group_of(row)]);
        }
        for row in near[..count].iter().copied() {
            let (group, rank) = (group_of(row), ranks[row]);
            if rank > self.bounds[group]
                || nulls.is_some_and(|nulls| nulls.is_null(row))
                || !passes(filter, row)
            {
                continue;
            }
            match &mut self.ranked {
                Some(ranked) if LeastRanks::takes(rank) => {
                    self.bounds[group] = self.bounds[group].min(ranked[group].add(rank));
                }
                _ => chosen.push(row as u32),
            }
        }
        let chosen = UInt32Array::from(chosen);
        let rows = self.converter.convert_columns(&take_arrays(arguments, &chosen, None)?)?;
        for (row, at) in rows.iter().zip(chosen.values().iter().map(|at| *at as usize)) {
            self.change(group_of(at), |least, depth| least.add(row.data(), 1, ranks[at], depth));
        }
        Ok(())
    }

    fn take(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        let (rows, _) = (groups.take_needed(&mut self.rows), groups.take_needed(&mut self.bounds));
        self.heap_bytes -= rows.iter().map(LeastRows::heap_bytes).sum::<usize>();
        let Some(ranked) = self.ranked.as_mut().map(|ranked| groups.take_needed(ranked)) else {
            return written(rows.into_iter().map(Ok));
        };
        let ranks = ranked.iter().flat_map(LeastRanks::counted).map(|(rank, _)| rank).collect_vec();
        let encoded = self.converter.convert_columns(&[values_of(ranks, &self.first)?])?;
        let mut encoded = encoded.iter();
        written(rows.into_iter().zip(&ranked).map(|(mut rows, ranked)| {
            for ((rank, copies), row) in ranked.counted().zip(&mut encoded) {
                rows.add(row.data(), copies, rank, self.depth);
            }
            Ok(rows)
        }))
    }

    fn merge(&mut self, totals: &ArrayRef, group_of: impl Fn(usize) -> usize) -> Result<()> {
        for (row, total) in totals.as_binary::<i64>().iter().enumerate() {
            let other = read(total)?;
            self.change(group_of(row), |least, depth| least.merge(other, depth));
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        let ranked = self.ranked.as_ref().map_or(0, |_| size_of::<LeastRanks>());
        self.rows.capacity() * (size_of::<LeastRows>() + ranked + size_of::<i64>())
            + self.heap_bytes
    }
}

pub(super) fn converter(columns: &[(DataType, SortOptions)]) -> Result<RowConverter> {
    let field = |(kind, order): &(DataType, _)| SortField::new_with_options(kind.clone(), *order);
    Ok(RowConverter::new(columns.iter().map(field).collect())?)
}

pub(super) fn read(total: Option<&[u8]>) -> Result<LeastRows> {
    Ok(total.map(LeastRows::read).transpose()?.unwrap_or_default())
}

pub(super) fn written(totals: impl Iterator<Item = Result<LeastRows>>) -> Result<ArrayRef> {
    let (mut bytes, mut offsets) = (Vec::new(), vec![0]);
    for total in totals {
        total?.write(&mut bytes);
        offsets.push(bytes.len() as i64);
    }
    Ok(Arc::new(LargeBinaryArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), None)?))
}
