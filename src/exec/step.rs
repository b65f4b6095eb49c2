//! A step's way: read, cancel, pair, label. A partition runs its share of each step in order.

use std::sync::Arc;

use async_stream::try_stream;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tracing::Instrument;

use super::compare::{Changes, ComparedColumns, cancel, pair};
use super::emit::{Emitter, Labeller, StepItem, StepStream};
use super::runtime::{Resources, SpillBuffer, SpillBuffers};
use super::source::{Candidates, RowSource, StepSource, fetch_footers_ahead, read_key_deletes};
use crate::model::{Result, Shape, Side, Sides};

pub(super) fn run_steps(source: &RowSource, steps: Vec<StepSource>) -> Result<StepStream> {
    let labeller = Arc::new(Labeller::new(&source.query)?);
    let metrics = source.resources.metrics.clone();
    let steps = steps.into_iter().map(move |step| {
        let emit = Emitter::new(&labeller, step.work.commit, &metrics);
        (step.work.bytes, run_step(step, emit).try_flatten().boxed())
    });
    Ok(source.resources.chain(steps))
}

/// The streams that make up a step's output. Each is read to its end before the next is made.
fn run_step(step: StepSource, emit: Emitter) -> BoxStream<'static, Result<StepStream>> {
    let mark = |item| stream::iter([Ok(item)]).boxed();
    Box::pin(try_stream! {
        let (source, resources) = (&step.rows, &step.rows.resources);
        let _fetching = fetch_footers_ahead(source, &step.work);
        yield key_only_deletes(&step, &emit)?;
        yield emit.unpaired(Side::Delete, step.streamed(Side::Delete));

        let changes = Changes::new(resources, source.query.output.shape == Shape::Events);
        let mut carried = step.carried().await?;
        let mut new_rows = Vec::new();
        for group in &step.work.compared {
            let span = tracing::debug_span!("compare", step = step.work.commit.ordinal, files = group.files.len());
            let Candidates { buckets, certain } = step.read_group(group, &mut carried).instrument(span).await?;
            yield emit.unpaired(Side::Delete, source.stream(Side::Delete, certain.deletes));
            new_rows.extend(certain.inserts);
            for buckets in buckets.chunks(resources.cores()) {
                settle_all(resources, &source.layout, buckets, &changes).await?;
                yield emit.changes(&changes, Side::Delete).await;
            }
        }
        if let Some(carried) = carried {
            yield emit.unpaired(Side::Delete, carried.drain().await);
        }
        yield mark(StepItem::EndOfRemovals);

        yield emit.changes(&changes, Side::Insert).await;
        yield emit.unpaired(Side::Insert, source.stream(Side::Insert, new_rows));
        yield emit.unpaired(Side::Insert, step.streamed(Side::Insert));
        step.finish();
        yield mark(StepItem::EndOfStep);
    })
}

/// Cancels the equal `rows`, and moves the others to `changes`, paired if they pair.
pub(super) async fn cancel_and_pair(
    resources: &Resources,
    layout: &ComparedColumns,
    rows: Sides<SpillBuffer>,
    changes: &Changes,
) -> Result<()> {
    let Some(key) = &layout.key else {
        return cancel(resources, layout, rows, &changes.unpaired).await;
    };
    let left = SpillBuffers::sides(resources);
    cancel(resources, layout, rows, &left).await?;
    pair(resources, layout, key, left, changes).await
}

/// Gives each of `buckets` a core, or a lone one all of them.
pub(super) async fn settle_all(
    resources: &Resources,
    layout: &ComparedColumns,
    buckets: &[Sides<SpillBuffer>],
    changes: &Changes,
) -> Result<()> {
    if let [only] = buckets {
        return cancel_and_pair(resources, layout, only.clone(), changes).await;
    }
    let pieces = buckets.iter().cloned().map(|rows| {
        let (resources, layout, changes) =
            (resources.on_one_core(), layout.clone(), changes.clone());
        (u64::MAX, async move { cancel_and_pair(&resources, &layout, rows, &changes).await })
    });
    resources.run_all(pieces.collect()).await
}

fn key_only_deletes(step: &StepSource, emit: &Emitter) -> Result<StepStream> {
    let files = step.work.key_deletes.iter().map(|file| {
        let keys = read_key_deletes(&step.rows, file)?;
        Ok((file.size, emit.keys(file.clone(), keys.batches, keys.is_unjudged)))
    });
    Ok(step.rows.resources.chain(files.collect::<Result<Vec<_>>>()?.into_iter()))
}
