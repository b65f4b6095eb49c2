//! Encodes the operators. They hold their files' names, so decoding reads nothing.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowUDF};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::physical_plan::{DefaultPhysicalExtensionCodec, PhysicalExtensionCodec};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::envelope::{decode_expr, encode_expr, open, seal};
use crate::exec::{ChangesExec, DifferenceExec, ExecSpec};
use crate::model::{Error, Result};
use crate::request::{Conjunct, Filters, Rule};
use crate::sql::{Fence, FenceExec, Irreversible, scalar_functions};
use crate::storage::{Backend, Caches, Files, Relocation};

/// Encodes a feed's operators, and leaves everything else to an inner codec.
///
/// A decoded operator reads through the object stores of the [`TaskContext`] that decodes it.
/// Plan with [`Distributed`](crate::Distributed) to spread large commits too.
///
/// ```
/// use datafusion::physical_plan::collect;
/// use datafusion::prelude::SessionContext;
/// use datafusion_iceberg_changes::{ChangesPhysicalCodec, register};
/// use datafusion_proto::bytes::{
///     physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
/// };
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let here = SessionContext::new().enable_url_table();
/// let codec = ChangesPhysicalCodec::default();
/// register(&here)?;
/// let query = "SELECT * FROM changes('tests/fixtures/tables/copy_on_write/table', 'main~1')";
/// let plan = here.sql(query).await?.create_physical_plan().await?;
/// let bytes = physical_plan_to_bytes_with_extension_codec(plan, &codec)?;
///
/// let there = SessionContext::new().task_ctx();
/// let plan = physical_plan_from_bytes_with_extension_codec(&bytes, &there, &codec)?;
/// assert_eq!(collect(plan, there).await?.iter().map(|rows| rows.num_rows()).sum::<usize>(), 4);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct ChangesPhysicalCodec {
    inner: Arc<dyn PhysicalExtensionCodec>,
}

impl ChangesPhysicalCodec {
    /// Wraps the engine's own codec, such as Ballista's.
    pub fn new(inner: Arc<dyn PhysicalExtensionCodec>) -> Self {
        Self { inner }
    }
}

impl Default for ChangesPhysicalCodec {
    fn default() -> Self {
        Self::new(Arc::new(DefaultPhysicalExtensionCodec {}))
    }
}

/// Stands for a workaround's operator or function, which have nothing more to say.
const WORKAROUND: &[u8] = b"\0iceberg-changes-workaround";
const RUNS_ONCE: &[u8] = b"\0iceberg-changes-runs-once";

/// `J` is an [`ExecSpec`], borrowed while it is encoded.
#[derive(Serialize, Deserialize)]
struct Operator<J> {
    spec: J,
    filter_option: Vec<Bytes>,
    conjuncts: Vec<(Bytes, Rule)>,
    kind: OperatorKind,
}

#[derive(Serialize, Deserialize)]
enum OperatorKind {
    Changes { relocation: Option<Relocation>, cache_scope: String },
    Difference,
}

fn encode(spec: &ExecSpec, kind: OperatorKind, buffer: &mut Vec<u8>) -> Result<()> {
    let Filters { filter_option, conjuncts } = &spec.query.filters;
    let conjuncts = conjuncts.iter().map(|c| encode_expr(&c.expr).map(|expr| (expr, c.rule)));
    let (filter_option, conjuncts) =
        (filter_option.iter().map(encode_expr).try_collect()?, conjuncts.try_collect()?);
    seal(&Operator { spec, filter_option, conjuncts, kind }, buffer)
}

fn decode(
    operator: Operator<ExecSpec>,
    inputs: &[Arc<dyn ExecutionPlan>],
    context: &TaskContext,
) -> Result<Arc<dyn ExecutionPlan>> {
    let Operator { mut spec, filter_option, conjuncts, kind } = operator;
    let conjunct = |(expr, rule): (Bytes, Rule)| {
        decode_expr(&expr, context).map(|expr| Conjunct { expr, rule })
    };
    spec.query.filters = Filters {
        filter_option: filter_option.iter().map(|expr| decode_expr(expr, context)).try_collect()?,
        conjuncts: conjuncts.into_iter().map(conjunct).try_collect()?,
    };
    spec.query.props.config_options = Some(context.session_config().options().clone());
    Ok(match (kind, inputs) {
        (OperatorKind::Changes { relocation, cache_scope }, []) => {
            let stores = Backend::Stores(context.runtime_env().object_store_registry.clone());
            let files = Files::new(stores, Caches::of(context.session_config()));
            Arc::new(ChangesExec::new(Arc::new(spec), Files { relocation, cache_scope, ..files })?)
        }
        (OperatorKind::Difference, [input]) => {
            Arc::new(DifferenceExec::new(Arc::new(spec), input.clone())?)
        }
        _ => return Err(Error::bug("an operator has the wrong number of inputs")),
    })
}

impl PhysicalExtensionCodec for ChangesPhysicalCodec {
    fn try_encode(&self, node: Arc<dyn ExecutionPlan>, buf: &mut Vec<u8>) -> DataFusionResult<()> {
        if let Some(ChangesExec { spec, files, .. }) = node.downcast_ref() {
            let Files { relocation, cache_scope, .. } = files.clone();
            Ok(encode(spec, OperatorKind::Changes { relocation, cache_scope }, buf)?)
        } else if let Some(DifferenceExec { spec, .. }) = node.downcast_ref() {
            Ok(encode(spec, OperatorKind::Difference, buf)?)
        } else if let Some(FenceExec { fence, .. }) = node.downcast_ref() {
            let runs_once = matches!(fence, Fence::RunsOnce | Fence::RunsOnceIfSent);
            buf.extend(if runs_once { RUNS_ONCE } else { WORKAROUND });
            Ok(())
        } else {
            self.inner.try_encode(node, buf)
        }
    }

    fn try_decode(
        &self,
        buf: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        ctx: &TaskContext,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        match (buf, inputs) {
            (WORKAROUND, [input]) => Ok(FenceExec::plan(Fence::HidesOrder, input.clone())),
            (RUNS_ONCE, [input]) => Ok(FenceExec::plan(Fence::RunsOnce, input.clone())),
            _ => match open(buf)? {
                Some(operator) => Ok(decode(operator, inputs, ctx)?),
                None => self.inner.try_decode(buf, inputs, ctx),
            },
        }
    }

    fn try_encode_expr(
        &self,
        node: &Arc<dyn PhysicalExpr>,
        buf: &mut Vec<u8>,
    ) -> DataFusionResult<()> {
        self.inner.try_encode_expr(node, buf)
    }

    fn try_decode_expr(
        &self,
        buf: &[u8],
        inputs: &[Arc<dyn PhysicalExpr>],
    ) -> DataFusionResult<Arc<dyn PhysicalExpr>> {
        self.inner.try_decode_expr(buf, inputs)
    }

    fn try_encode_udf(&self, node: &ScalarUDF, buf: &mut Vec<u8>) -> DataFusionResult<()> {
        self.inner.try_encode_udf(node, buf)
    }

    fn try_decode_udf(&self, name: &str, buf: &[u8]) -> DataFusionResult<Arc<ScalarUDF>> {
        let own = scalar_functions().find(|function| buf.is_empty() && function.name() == name);
        own.map_or_else(|| self.inner.try_decode_udf(name, buf), Ok)
    }

    fn try_encode_udaf(&self, node: &AggregateUDF, buf: &mut Vec<u8>) -> DataFusionResult<()> {
        if node.inner().is::<Irreversible>() {
            buf.extend(WORKAROUND);
            return Ok(());
        }
        self.inner.try_encode_udaf(node, buf)
    }

    fn try_decode_udaf(&self, name: &str, buf: &[u8]) -> DataFusionResult<Arc<AggregateUDF>> {
        match Irreversible::named(name) {
            Some(own) if buf == WORKAROUND => Ok(Arc::new(own.into())),
            _ => self.inner.try_decode_udaf(name, buf),
        }
    }

    fn try_encode_udwf(&self, node: &WindowUDF, buf: &mut Vec<u8>) -> DataFusionResult<()> {
        self.inner.try_encode_udwf(node, buf)
    }

    fn try_decode_udwf(&self, name: &str, buf: &[u8]) -> DataFusionResult<Arc<WindowUDF>> {
        self.inner.try_decode_udwf(name, buf)
    }
}
