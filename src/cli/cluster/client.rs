//! Submits physical plans to a scheduler, and fetches their results partition by partition.

use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use ballista_core::client::BallistaClient;
use ballista_core::extension::BallistaConfigGrpcEndpoint;
use ballista_core::serde::protobuf::execute_query_params::Query;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{
    CancelJobParams, ExecuteQueryParams, GetJobMetricsParams, GetJobStatusParams, KeyValuePair,
    OperatorWithMetrics, PartitionLocation, execute_query_result, job_status,
};
use datafusion::arrow::array::RecordBatch;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::{DataFusionError, Result};
use futures::future::join_all;
use futures::{Stream, TryStreamExt};
use itertools::Itertools;
use parking_lot::Mutex;
use tonic::transport::{Channel, Endpoint};

use super::args::Address;
use super::job_error::{explain, is_executor_lost};
use super::settings::MAX_MESSAGE_BYTES;

/// How long a server may take to answer when it has nothing to compute.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often a plan is submitted, if its jobs keep losing executors.
const ATTEMPTS: usize = 3;

#[derive(Debug)]
pub struct Client {
    address: Address,
    scheduler: SchedulerGrpcClient<Channel>,
    jobs: Mutex<Vec<String>>,
}

/// A job that has succeeded.
pub struct Finished {
    id: String,
    /// Where each output partition lies, in order.
    pub partitions: Vec<PartitionLocation>,
}

/// Makes a connection notice a peer that has gone silent.
fn watchful(endpoint: Endpoint) -> Endpoint {
    let endpoint = endpoint.connect_timeout(PATIENCE).tcp_nodelay(true);
    endpoint.http2_keep_alive_interval(PATIENCE).keep_alive_timeout(PATIENCE)
}

pub fn endpoint(scheduler: &Address) -> Result<Endpoint> {
    Endpoint::from_shared(scheduler.url())
        .map(watchful)
        .map_err(|error| unreachable(scheduler, &error))
}

fn unreachable(scheduler: &Address, error: &(dyn std::error::Error + 'static)) -> DataFusionError {
    let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    let cause =
        root.downcast_ref::<tonic::Status>().map_or(root.to_string(), |s| s.message().to_owned());
    DataFusionError::Execution(format!(
        "cannot reach a Ballista scheduler at {scheduler} ({cause}); \
         check the address, or start one with `iceberg-changes scheduler`"
    ))
}

impl Client {
    /// Connects, and checks that it is a scheduler that answers.
    pub async fn connect(address: &Address) -> Result<Self> {
        let scheduler = SchedulerGrpcClient::new(endpoint(address)?.connect_lazy())
            .max_decoding_message_size(MAX_MESSAGE_BYTES as usize);
        let client = Client { address: address.clone(), scheduler, jobs: Mutex::default() };
        let answer = tokio::time::timeout(PATIENCE, client.status("")).await;
        answer.map_err(|error| unreachable(address, &error))??;
        Ok(client)
    }

    /// Runs an encoded plan to its end.
    pub async fn run(&self, plan: &[u8], settings: &[KeyValuePair]) -> Result<Finished> {
        let mut attempt = 1;
        loop {
            let id = self.submit(plan, settings).await?;
            match self.wait(&id).await? {
                Ok(partitions) => return Ok(Finished { id, partitions }),
                Err(error) if is_executor_lost(&error) && attempt < ATTEMPTS => {
                    tracing::warn!("an executor was lost; running the query again");
                }
                Err(error) => return Err(DataFusionError::Execution(explain(&error))),
            }
            attempt += 1;
        }
    }

    async fn submit(&self, plan: &[u8], settings: &[KeyValuePair]) -> Result<String> {
        let id = uuid::Uuid::new_v4().to_string();
        let query = ExecuteQueryParams {
            query: Some(Query::PhysicalPlan(plan.to_vec())),
            settings: settings.to_vec(),
            session_id: id.clone(),
            operation_id: id,
        };
        let answer = self.scheduler.clone().execute_query(query).await;
        match answer.map_err(|error| unreachable(&self.address, &error))?.into_inner().result {
            Some(execute_query_result::Result::Success(job)) => {
                self.jobs.lock().push(job.job_id.clone());
                Ok(job.job_id)
            }
            refusal => exec_err!(
                "the scheduler cannot decode the plan; it needs this version's codecs: {refusal:?}"
            ),
        }
    }

    async fn status(&self, job_id: &str) -> Result<Option<job_status::Status>> {
        let request = GetJobStatusParams { job_id: job_id.to_owned() };
        let answer = self.scheduler.clone().get_job_status(request).await;
        let job = answer.map_err(|error| unreachable(&self.address, &error))?.into_inner().status;
        Ok(job.and_then(|job| job.status))
    }

    /// The job's output, or the scheduler's words for its failure.
    async fn wait(&self, job_id: &str) -> Result<Result<Vec<PartitionLocation>, String>> {
        let mut pause = Duration::from_millis(2);
        let mut unknown_for = Duration::ZERO;
        loop {
            tokio::time::sleep(pause).await;
            match self.status(job_id).await? {
                Some(job_status::Status::Successful(job)) => {
                    let output = job.partition_location.into_iter();
                    return Ok(Ok(output.sorted_by_key(|part| part.map_partition_id).collect()));
                }
                Some(job_status::Status::Failed(job)) => return Ok(Err(job.error)),
                Some(_) => unknown_for = Duration::ZERO,
                // A job is unknown for a moment as it moves between the scheduler's lists.
                None if unknown_for < PATIENCE => unknown_for += pause,
                None => return exec_err!("the scheduler was restarted in mid-query; run it again"),
            }
            pause = pause.mul_f32(1.3).min(Duration::from_millis(250));
        }
    }

    /// The operators of a job with their metrics, which the scheduler keeps for a while.
    pub async fn operators(&self, job: &Finished) -> Result<Vec<OperatorWithMetrics>> {
        let request = GetJobMetricsParams { job_id: job.id.clone() };
        let answer = self.scheduler.clone().get_job_metrics(request).await;
        let answer = answer.map_err(|error| exec_datafusion_err!("{}", error.message()))?;
        Ok(answer.into_inner().stages.into_iter().flat_map(|stage| stage.operators).collect())
    }

    /// Stops the jobs that still run, and has the executors delete the files of all.
    pub async fn release_jobs(&self) {
        let jobs = std::mem::take(&mut *self.jobs.lock());
        let release =
            async |job_id| self.scheduler.clone().cancel_job(CancelJobParams { job_id }).await;
        // The scheduler does it in a day if this fails.
        tokio::time::timeout(PATIENCE, join_all(jobs.into_iter().map(release))).await.ok();
    }
}

/// One partition of a result. It ends without an error only if every row has come.
pub fn fetch(location: PartitionLocation) -> impl Stream<Item = Result<RecordBatch>> {
    try_stream! {
        let parts = (location.executor_meta, location.partition_id, location.partition_stats);
        let (Some(executor), Some(partition), Some(statistics)) = parts else {
            exec_err!("the scheduler did not say where the result is")?;
            return;
        };
        if statistics.num_rows == 0 {
            return;
        }
        let lost = |problem: &dyn std::fmt::Display| {
            DataFusionError::Execution(format!(
                "cannot fetch the result from the executor at {}:{}; if it was lost, run the \
                 query again: {problem}",
                executor.host, executor.port
            ))
        };
        let watchful = BallistaConfigGrpcEndpoint::new(Arc::new(|endpoint| Ok(watchful(endpoint))));
        let (host, port, limit) = (&executor.host, executor.port as u16, MAX_MESSAGE_BYTES as usize);
        let (uses_tls, attempts, as_flight) = (false, 1, false);
        let mut client =
            BallistaClient::try_new(host, port, limit, uses_tls, Some(Arc::new(watchful)), attempts, 0, 0, 0)
                .await
                .map_err(|error| lost(&error))?;
        let mut batches = client
            .fetch_partition(&executor.id, &partition.into(), location.file_id, location.is_sort_shuffle, as_flight)
            .await
            .map_err(|error| lost(&error))?;
        let mut rows = 0;
        while let Some(batch) = batches.try_next().await.map_err(|error| lost(&error))? {
            rows += batch.num_rows() as i64;
            yield batch;
        }
        if rows != statistics.num_rows {
            Err(lost(&format!("{rows} of {} rows came", statistics.num_rows)))?;
        }
    }
}
