//! Makes a job that loses an executor fail, where Ballista 54 would repeat rows or wait for ever.
//!
//! Ballista recovers by running tasks again, but keeps what their first run gave to the next stage
//! or to the client, which then reads those rows twice. So here no task runs twice: the job
//! fails, and the client submits the same plan as a new one.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::error::{BallistaError, Result};
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpc;
use ballista_core::serde::protobuf::{
    ExecutionError, FailedTask, MultiTaskDefinition, TaskStatus, UpdateTaskStatusParams,
    failed_task, job_status, task_status,
};
use ballista_core::serde::scheduler::ExecutorMetadata;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::scheduler_server::SchedulerServer;
use ballista_scheduler::state::executor_manager::ExecutorManager;
use ballista_scheduler::state::task_manager::{JobInfoCache, TaskLauncher};
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use parking_lot::Mutex;

use super::announce::announce;

pub const EXECUTOR_LOST: &str = "an executor was lost in mid-query";
pub const NO_EXECUTOR: &str = "the scheduler has no executor";
const TICK: Duration = Duration::from_millis(250);

type Server = SchedulerServer<LogicalPlanNode, PhysicalPlanNode>;

#[derive(Default)]
pub struct Watchdog {
    server: OnceLock<Server>,
    /// By job, the stage and partition of each task that was launched.
    launched: Mutex<HashMap<String, HashSet<(u32, u32)>>>,
}

impl Watchdog {
    /// Takes the started server whose launcher this is.
    pub fn attach(&self, server: Server) -> &Server {
        self.server.get_or_init(|| server)
    }

    /// Reports executors as they come and go, and fails jobs that wait `patience` without any.
    pub async fn watch(
        &self,
        server: &Server,
        cluster: &BallistaCluster,
        patience: Duration,
    ) -> Result<()> {
        let mut known = HashSet::new();
        let mut waiting_since: HashMap<JobId, Instant> = HashMap::new();
        loop {
            tokio::time::sleep(TICK).await;
            let executors = cluster.cluster_state().registered_executor_metadata().await;
            let present: HashSet<_> =
                executors.iter().map(|one| format!("{}:{}", one.host, one.port)).collect();
            known.difference(&present).for_each(|gone| announce(format!("executor {gone} left")));
            present.difference(&known).for_each(|new| announce(format!("executor {new} joined")));
            known = present;

            let jobs = {
                // Locked first, so that a job which starts now is not forgotten.
                let mut launched = self.launched.lock();
                let jobs = server.state.task_manager.get_running_job_cache();
                launched.retain(|id, _| jobs.contains_key(id.as_str()));
                jobs
            };
            waiting_since.retain(|id, _| executors.is_empty() && jobs.contains_key(id));
            if let Some(executor) = executors.first() {
                // Ballista offers a lost executor's tasks again only after a report.
                if !jobs.is_empty() {
                    report(server, &executor.id, vec![]).await?;
                }
                continue;
            }
            for (id, job) in jobs.iter() {
                let waited = waiting_since.entry(id.clone()).or_insert_with(Instant::now).elapsed();
                if waited > 2 * patience {
                    // Cancelling frees the job, but overwrites the reason that its client polls for.
                    server.cancel_job(id.clone()).await?;
                } else if waited > patience {
                    fail(cluster, id, job).await?;
                }
            }
        }
    }

    fn is_first_run(&self, stage: &MultiTaskDefinition) -> bool {
        let mut launched = self.launched.lock();
        let launched = launched.entry(stage.job_id.clone()).or_default();
        stage.task_ids.iter().all(|task| launched.insert((stage.stage_id, task.partition_id)))
    }
}

#[async_trait]
impl TaskLauncher for Watchdog {
    async fn launch_tasks(
        &self,
        executor: &ExecutorMetadata,
        tasks: Vec<MultiTaskDefinition>,
        executors: &ExecutorManager,
    ) -> Result<()> {
        let not_started = || BallistaError::Internal("the scheduler has not started".to_owned());
        let server = self.server.get().ok_or_else(not_started)?;
        let (first, again): (Vec<_>, Vec<_>) =
            tasks.into_iter().partition(|stage| self.is_first_run(stage));
        if !again.is_empty() {
            report(server, &executor.id, again.iter().flat_map(refusals).collect()).await?;
        }
        executors.launch_multi_task(&executor.id, first, server.scheduler_name.clone()).await
    }
}

/// The reports that the tasks of `stage` would give if they had run and failed.
fn refusals(stage: &MultiTaskDefinition) -> impl Iterator<Item = TaskStatus> {
    stage.task_ids.iter().map(|task| TaskStatus {
        task_id: task.task_id,
        job_id: stage.job_id.clone(),
        stage_id: stage.stage_id,
        stage_attempt_num: stage.stage_attempt_num,
        partition_id: task.partition_id,
        status: Some(task_status::Status::Failed(FailedTask {
            error: EXECUTOR_LOST.to_owned(),
            failed_reason: Some(failed_task::FailedReason::ExecutionError(ExecutionError {})),
            ..FailedTask::default()
        })),
        ..TaskStatus::default()
    })
}

async fn report(server: &Server, executor_id: &str, task_status: Vec<TaskStatus>) -> Result<()> {
    let report = UpdateTaskStatusParams { executor_id: executor_id.to_owned(), task_status };
    SchedulerGrpc::update_task_status(server, tonic::Request::new(report)).await?;
    Ok(())
}

async fn fail(cluster: &BallistaCluster, id: &JobId, job: &JobInfoCache) -> Result<()> {
    let mut graph = job.execution_graph.write().await;
    if matches!(graph.status().status, Some(job_status::Status::Running(_))) {
        graph.fail_job(NO_EXECUTOR.to_owned());
        cluster.job_state().save_job(id, &graph).await?;
    }
    Ok(())
}
