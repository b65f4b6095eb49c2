//! The loop of a run: lists patterns, polls tables, and starts a job for each group that is behind.
//!
//! An idle table costs its metadata and a poll, and holds no task, connection or buffer.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::prelude::SessionContext;
use futures::future::{BoxFuture, Either, pending, select};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use itertools::Itertools;
use tokio::sync::Semaphore;

use super::job::{Finished, Job, Outcome, Surroundings, listed};
use super::listing::{Listing, list, warn_of_leaving};
use super::member::{Member, State, TableOutcome, Trouble};
use super::moment::LOADS_AT_ONCE;
use super::spec::{ReportFailure, RunSpec};
use super::subject::Loaded;
use super::survey::{Survey, groups, survey};
use crate::catalog::TableSource;
use crate::model::{Error, FIRST_RETRY_DELAY, Result, default_retries, printable, retry_delays};
use crate::sink::database::replica::Target;
use crate::storage::Caches;

/// Tables without a recent commit take turns, so that a thousand cost no more than this many.
const QUIET_POLLS_PER_ROUND: usize = 200;
const ROUNDS_PER_LISTING: u64 = 5;
/// Stands in for a wait that the clock cannot count to.
const AGES: Duration = Duration::from_secs(1 << 30);

enum Event {
    Listed { pattern: usize, tables: Result<Vec<TableSource>> },
    Polled { id: usize, jobs: u64, table: Result<Box<Loaded>> },
    Surveyed(Result<Survey>),
}

/// What was being done when something failed.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Connecting,
    Loading,
    Writing,
}

pub(super) struct Scheduler {
    around: Arc<Surroundings>,
    poll_interval: Option<Duration>,
    is_atomic: bool,
    retries: usize,
    report_failure: ReportFailure,
    members: BTreeMap<usize, Member>,
    next_id: usize,
    listings: Vec<Listing>,
    /// What can be dropped at any time.
    questions: FuturesUnordered<BoxFuture<'static, Event>>,
    /// They end by themselves at a stop, since one may be committing.
    jobs: FuturesUnordered<BoxFuture<'static, (Vec<usize>, Finished)>>,
    is_surveying: bool,
    loads: Arc<Semaphore>,
    rounds: u64,
}

impl Scheduler {
    pub fn new(spec: RunSpec, members: Vec<Member>, ctx: &SessionContext) -> Self {
        // A session without caches would otherwise get new ones for each transaction.
        let mut state = ctx.state();
        let caches = Caches::of(state.config());
        state.config_mut().set_extension(caches);
        let around = Surroundings {
            database: spec.database,
            ctx: SessionContext::new_with_state(state.clone()),
            state,
            follows: spec.poll_interval.is_some(),
            stop: spec.stop.unwrap_or_else(|| pending().boxed()).shared(),
        };
        Scheduler {
            around: Arc::new(around),
            poll_interval: spec.poll_interval.map(|interval| interval.min(AGES)),
            is_atomic: spec.is_atomic,
            retries: spec.retries.unwrap_or(default_retries(spec.poll_interval.is_some())),
            report_failure: spec.report_failure,
            next_id: members.len(),
            members: members.into_iter().enumerate().collect(),
            listings: spec.patterns.into_iter().map(Listing::new).collect(),
            questions: FuturesUnordered::new(),
            jobs: FuturesUnordered::new(),
            is_surveying: false,
            loads: Semaphore::new(LOADS_AT_ONCE).into(),
            rounds: 0,
        }
    }

    /// It fails only if the tables of a pattern cannot be found.
    pub async fn run(mut self) -> Result<Vec<TableOutcome>> {
        let outcome = self.run_until_over().await;
        self.questions.clear();
        while let Some((ids, finished)) = self.jobs.next().await {
            self.on_finished(&ids, finished);
        }
        self.around.database.close_idle().await;
        let follows = self.around.follows;
        outcome.map(|()| self.members.into_values().map(|member| member.outcome(follows)).collect())
    }

    async fn run_until_over(&mut self) -> Result<()> {
        let interval = self.poll_interval.unwrap_or(AGES);
        let (mut stop, mut next_round) = (self.around.stop.clone(), Instant::now() + interval);
        self.start_listings();
        while !self.is_over() {
            if next_round <= Instant::now() {
                self.start_round();
                next_round = Instant::now() + interval;
            }
            let wake = self.start_due().into_iter().fold(next_round, Instant::min);
            let next =
                select(next_of(&mut self.jobs).boxed(), next_of(&mut self.questions).boxed());
            let next = next.map(|next| match next {
                Either::Left((finished, _)) => Either::Left(finished),
                Either::Right((event, _)) => Either::Right(event),
            });
            let next =
                match select(&mut stop, pin!(tokio::time::timeout_at(wake.into(), next))).await {
                    Either::Left(_) => break,
                    Either::Right((next, _)) => next.ok(),
                };
            match next {
                Some(Either::Left((ids, finished))) => self.on_finished(&ids, finished),
                Some(Either::Right(event)) => self.on_event(event)?,
                None => {}
            }
            // Each pass of this loop looks at every table.
            while let Some(Some(event)) = self.questions.next().now_or_never() {
                self.on_event(event)?;
            }
        }
        Ok(())
    }

    fn is_over(&self) -> bool {
        let mut members = self.members.values();
        if !self.listings.iter().all(Listing::has_answered) {
            false
        } else if self.around.follows {
            let is_hopeless = |member: &Member| {
                member.state != State::Running
                    && member.trouble.as_ref().is_some_and(|it| it.is_hopeless)
            };
            members.all(is_hopeless) && (!self.members.is_empty() || self.listings.is_empty())
        } else {
            members.all(|member| matches!(member.state, State::Current | State::Failed))
        }
    }

    fn start_listings(&mut self) {
        for (pattern, listing) in self.listings.iter_mut().enumerate() {
            if let Some(question) = listing.ask(self.retries) {
                let database = self.around.database.clone();
                let listed = async move {
                    Event::Listed { pattern, tables: list(question, &database).await }
                };
                self.questions.push(listed.boxed());
            }
        }
    }

    fn start_round(&mut self) {
        self.rounds += 1;
        if self.rounds.is_multiple_of(ROUNDS_PER_LISTING) {
            self.start_listings();
        }
        let idle = self
            .members
            .iter_mut()
            .filter(|(_, member)| member.awaits_commit() && !member.is_polling);
        let (busy, mut quiet): (Vec<_>, Vec<_>) = idle.partition(|(_, member)| member.is_busy());
        quiet.sort_by_key(|(_, member)| member.last_poll);
        quiet.truncate(QUIET_POLLS_PER_ROUND);
        for (&id, member) in busy.into_iter().chain(quiet) {
            (member.is_polling, member.last_poll) = (true, Instant::now());
            let (subject, jobs) = (member.subject.clone(), member.jobs);
            let (around, loads) = (self.around.clone(), self.loads.clone());
            let poll = async move {
                let _turn = loads.acquire().await;
                Event::Polled { id, jobs, table: subject.load(&around.state).await.map(Box::new) }
            };
            self.questions.push(poll.boxed());
        }
    }

    /// Starts on the tables that are due, and returns when the next one will be.
    fn start_due(&mut self) -> Option<Instant> {
        let (now, mut next, mut any_is_due) = (Instant::now(), None::<Instant>, false);
        for member in self.members.values_mut() {
            match member.state {
                State::Waiting(until) if until <= now => member.state = State::Due,
                State::Waiting(until) => next = Some(next.map_or(until, |next| next.min(until))),
                _ => {}
            }
            any_is_due |= member.state == State::Due;
        }
        if any_is_due && !self.is_surveying && self.listings.iter().all(Listing::has_answered) {
            let unnamed = self.members.iter().filter(|(_, member)| {
                member.state == State::Due && !matches!(member.target, Some(Ok(_)))
            });
            let names = unnamed.map(|(id, member)| (*id, member.spec.target_name())).collect_vec();
            let (database, needs_ties) =
                (self.around.database.clone(), self.members.len() > 1 && !self.is_atomic);
            let surveyed =
                async move { Event::Surveyed(survey(&database, names, needs_ties).await) };
            self.questions.push(surveyed.boxed());
            self.is_surveying = true;
        }
        next
    }

    fn on_event(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Listed { pattern, tables } => self.on_listed(pattern, tables)?,
            Event::Polled { id, jobs, table } => self.on_polled(id, jobs, table),
            Event::Surveyed(survey) => {
                self.is_surveying = false;
                match survey {
                    Ok(survey) => self.on_surveyed(survey),
                    Err(error) => {
                        let due =
                            self.members.iter().filter(|(_, member)| member.state == State::Due);
                        let (ids, names): (Vec<_>, Vec<_>) =
                            due.map(|(id, member)| (*id, member.name())).unzip();
                        let error = error.in_table(&listed(names.into_iter()));
                        self.on_failure(&ids, error, Stage::Connecting);
                    }
                }
            }
        }
        Ok(())
    }

    fn on_listed(&mut self, pattern: usize, tables: Result<Vec<TableSource>>) -> Result<()> {
        let Some(tables) = self.listings[pattern].answer(tables, self.around.follows)? else {
            return Ok(());
        };
        let named = tables.into_iter().map(|table| Ok((table.full_name()?, table)));
        let mut tables: BTreeMap<String, TableSource> = named.collect::<Result<_>>()?;
        self.members.retain(|_, member| {
            let is_listed =
                member.spec.source.full_name().is_ok_and(|name| tables.contains_key(&name));
            let stays =
                is_listed || member.pattern != Some(pattern) || member.state == State::Running;
            if !stays {
                warn_of_leaving(member.name());
            }
            stays
        });
        for name in self.members.values().filter_map(|member| member.spec.source.full_name().ok()) {
            tables.remove(&name);
        }
        for table in tables.into_values() {
            let mut member = Member::new(self.listings[pattern].spec_of(table)?);
            member.pattern = Some(pattern);
            self.members.insert(self.next_id, member);
            self.next_id += 1;
        }
        Ok(())
    }

    fn on_polled(&mut self, id: usize, jobs: u64, table: Result<Box<Loaded>>) {
        let Some(member) = self.members.get_mut(&id) else { return };
        member.is_polling = false;
        if member.jobs != jobs || !member.awaits_commit() {
            return;
        }
        match table {
            Ok(table) if member.version != Some(table.versions()) => {
                (member.state, member.polled) = (State::Due, Some(*table));
                member.last_commit = Some(Instant::now());
            }
            Ok(_) if member.state == State::Current => (member.spec.report_idle)(),
            Err(error) if member.state == State::Current => {
                self.on_failure(&[id], error, Stage::Loading)
            }
            _ => {}
        }
    }

    fn on_surveyed(&mut self, Survey { targets, ties }: Survey) {
        let folded =
            |target: &Target| (target.schema.clone(), self.around.database.folded(&target.table));
        let named = self
            .members
            .iter()
            .filter_map(|(id, member)| Some((member.target.as_ref()?.as_ref().ok()?, *id)));
        let mut owners: HashMap<_, _> = named.map(|(target, id)| (folded(target), id)).collect();
        for (id, target) in targets {
            if !self.members.contains_key(&id) {
                continue;
            }
            let target = target.and_then(|target| match *owners.entry(folded(&target)).or_insert(id) {
                owner if owner == id => Ok(target),
                owner => Err(Error::invalid(format!(
                    "{} is synced into `{target}` too; sync one of them into another name or schema",
                    self.members[&owner].name()
                ))),
            });
            self.members.entry(id).and_modify(|member| member.target = Some(target));
        }

        let owner = |target| owners.get(&folded(target)).copied();
        let ties =
            ties.iter().filter_map(|(child, parent)| owner(child).zip(owner(parent))).collect_vec();
        let ids =
            self.members.iter().filter(|(_, member)| member.target.is_some()).map(|(id, _)| *id);
        for group in if self.is_atomic { vec![ids.collect()] } else { groups(ids, &ties) } {
            let any_is = |state| group.iter().any(|id| self.members[id].state == state);
            match (any_is(State::Due), any_is(State::Running)) {
                (true, false) => self.start_job(group),
                (true, true) => self.change_states(&group, State::Due, State::Queued),
                (false, _) => {}
            }
        }
    }

    fn change_states(&mut self, ids: &[usize], from: State, to: State) {
        for id in ids {
            if let Some(member) = self.members.get_mut(id).filter(|member| member.state == from) {
                member.state = to;
            }
        }
    }

    fn start_job(&mut self, ids: Vec<usize>) {
        let (mut parts, mut positions, mut polled) = (Vec::new(), Vec::new(), None);
        for id in &ids {
            let Some(member) = self.members.get_mut(id) else { continue };
            (member.state, member.jobs) = (State::Running, member.jobs + 1);
            parts.push(member.part(&self.around));
            positions.push(member.position.take());
            polled = member.polled.take().filter(|_| ids.len() == 1);
        }
        let job = match parts.into_iter().collect() {
            Ok(parts) => Job { parts, positions: positions.into_iter().collect(), polled },
            Err(error) => return self.on_failure(&ids, error, Stage::Writing),
        };
        let around = self.around.clone();
        self.jobs.push(async move { (ids, job.run(&around).await) }.boxed());
    }

    fn on_finished(&mut self, ids: &[usize], finished: Finished) {
        for member in self.members.values_mut() {
            if finished.lost_a_replica && member.state != State::Running {
                member.position = None;
            }
            if member.state == State::Queued
                || (finished.lost_a_replica && member.state == State::Current)
            {
                member.state = State::Due;
            }
        }
        let mut versions = finished.versions.into_iter();
        for id in ids {
            self.members.entry(*id).and_modify(|member| member.version = versions.next());
        }
        match finished.outcome {
            Outcome::Written(written) => {
                for (id, written) in ids.iter().zip(written) {
                    self.members
                        .entry(*id)
                        .and_modify(|member| member.note_written(written, finished.started));
                }
            }
            Outcome::Failed(error) => self.on_failure(ids, error, Stage::Writing),
            Outcome::Unreadable(error) => self.on_failure(ids, error, Stage::Loading),
            Outcome::Stopped => self.change_states(ids, State::Running, State::Due),
        }
    }

    /// Decides when the tables `ids`, which have failed together, are tried again.
    fn on_failure(&mut self, ids: &[usize], error: Error, stage: Stage) {
        let (follows, failed) =
            (self.around.follows, || ids.iter().filter_map(|id| self.members.get(id)));
        let has_worked = failed().any(|member| member.has_worked);
        // A replica outlasts the gap between dropping a table and creating it again.
        let is_gone =
            stage == Stage::Loading && has_worked && matches!(error, Error::InvalidRequest(_));
        let may_pass = error.is_retryable() || is_gone;
        let earlier = failed().filter_map(|member| member.trouble.as_ref());
        let earlier =
            earlier.filter(|trouble| trouble.error.is_retryable() == error.is_retryable());
        let count = earlier.map(|trouble| trouble.count).max().unwrap_or(0) + 1;
        let retries = failed().map(|member| member.spec.retries.unwrap_or(self.retries)).max();
        let is_reported = !may_pass || count > retries.unwrap_or(0);
        let is_mistake = !has_worked
            && (stage != Stage::Writing
                || !matches!(error, Error::Destination(_) | Error::Damaged(_)));
        let is_hopeless = is_reported && (may_pass || is_mistake);
        let delay =
            retry_delays(FIRST_RETRY_DELAY, count.min(64)).last().unwrap_or(FIRST_RETRY_DELAY);
        let delay = error.retry_delay(delay).min(AGES);

        let state = if is_reported && !follows {
            State::Failed
        } else {
            State::Waiting(Instant::now() + delay)
        };
        for id in ids {
            self.members.entry(*id).and_modify(|member| {
                (member.state, member.position, member.polled) = (state, None, None);
                member.trouble =
                    Some(Trouble { error: error.clone(), count, is_reported, is_hopeless });
            });
        }
        let is_only_outcome = self.members.len() == 1 && self.listings.is_empty() && self.is_over();
        if !is_reported {
            tracing::warn!("retrying in {delay:.1?}: {error}");
        } else if !is_only_outcome {
            let names =
                ids.iter().filter_map(|id| self.members.get(id)).map(Member::name).collect_vec();
            (self.report_failure)(&names, &error);
            if follows && !self.is_over() {
                let names = printable(&listed(names.into_iter()));
                tracing::warn!("{names}: waiting for the next commit, or at most {delay:.1?}");
            }
        }
        if is_gone {
            self.start_listings();
        }
    }
}

/// Is never ready if there is nothing.
async fn next_of<T>(futures: &mut FuturesUnordered<BoxFuture<'static, T>>) -> T {
    match futures.next().await {
        Some(next) => next,
        None => pending().await,
    }
}
