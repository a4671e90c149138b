//! Puts the parts of this folder together, starts the chores, and gives the handler what it needs.

use std::sync::Arc;

use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::accept::Acceptor;
use super::agent::DurableAgent;
use super::cancel::Canceler;
use super::chores::census::Census;
use super::chores::claimer::Claimer;
use super::chores::deadlines::Deadlines;
use super::chores::errands::Errands;
use super::chores::heartbeat::Heartbeat;
use super::chores::notifier::Notifier;
use super::chores::rescuer::Rescuer;
use super::chores::share::Share;
use super::chores::sweeper::Sweeper;
use super::chores::unblocker::Unblocker;
use super::claim::ClaimDesk;
use super::clearance::Clearance;
use super::commit::Committer;
use super::driver::DriverKit;
use super::identity::Identity;
use super::leases::Leases;
use super::lines::Lines;
use super::options::{ResumeOptions, RunOptions};
use super::peers::Pulse;
use super::queue::RunQueue;
use super::recovery::Recovery;
use super::resume::Resumer;
use super::shutdown::Shutdown;
use super::tied::TiedRuns;
use super::turn_draft::TurnRules;
use crate::SqlTaskStore;
use crate::model::fate::Blame;

pub(crate) struct Runs {
    pub acceptor: Arc<Acceptor>,
    pub canceler: Arc<Canceler>,
    pub shutdown: Shutdown,
    pub clearance: Clearance,
    /// Most chores stop as soon as a shutdown begins. This stops those that runs need to their end.
    no_runs_left: CancellationToken,
    heartbeat_ended: CancellationToken,
}

impl Runs {
    pub fn start(
        agent: Arc<dyn DurableAgent>,
        store: &SqlTaskStore,
        identity: &Arc<Identity>,
        options: RunOptions,
    ) -> Self {
        let shutdown = Shutdown::new();
        let queue = RunQueue::new(store.clone(), identity.clone(), &options);
        let canceler = Arc::new(Canceler {
            store: store.clone(),
            agent: agent.clone(),
            identity: identity.clone(),
            work: shutdown.work.clone(),
            in_hand: Default::default(),
        });
        let recovery = Arc::new(Recovery {
            store: store.clone(),
            identity: identity.clone(),
            queue: queue.clone(),
            canceler: canceler.clone(),
            await_input_for: options.await_input_for,
        });
        let stopping = shutdown.stopping.clone();
        let kit = Arc::new(DriverKit {
            agent,
            rules: TurnRules {
                max_task_bytes: store.shared.options.max_task_bytes,
                max_checkpoint_bytes: options.resume.as_ref().map(|it| it.max_checkpoint_bytes),
                retry: options.resume.as_ref().map(|it| it.retry),
                run_for: options.run_for,
                await_input_for: options.await_input_for,
                has_receipts: options.keep_receipts_for().is_some(),
            },
            leases: Leases::new(shutdown.work.clone()),
            lines: Lines::new(
                store.db().clone(),
                identity.agent_name.clone(),
                options.lines,
                queue.may_claim.clone(),
            ),
            committer: Committer { store: store.clone(), identity: identity.clone(), stopping },
            recovery,
            canceler: canceler.clone(),
            handing_over: shutdown.handing_over.clone(),
        });
        let acceptor = Arc::new(Acceptor {
            tied: Arc::new(TiedRuns { kit: kit.clone(), waiting: Default::default() }),
            kit,
            queue,
            resume: options.resume.clone(),
            draining: shutdown.draining.clone(),
        });
        let (no_runs_left, (pulse, seen_pulse)) =
            (shutdown.stopped.child_token(), watch::channel(Pulse::default()));
        let (finding, clearance) = Clearance::new(identity.agent_type.clone());
        let heartbeat = Heartbeat {
            db: store.db().clone(),
            identity: identity.clone(),
            resumes: options.resume.is_some(),
            draining: shutdown.draining.clone(),
            pulse,
            finding,
        };
        let heartbeat_ended = heartbeat.start(no_runs_left.clone());
        let runs = Self { acceptor, canceler, shutdown, clearance, no_runs_left, heartbeat_ended };
        runs.start_upkeep(seen_pulse);
        runs.start_claiming(&options);
        runs
    }

    /// The chores that every replica does.
    fn start_upkeep(&self, pulse: watch::Receiver<Pulse>) {
        let DriverKit { rules, leases, committer, recovery, canceler, .. } = &*self.acceptor.kit;
        let (store, identity) = (|| committer.store.clone(), || committer.identity.clone());
        let stop = || self.shutdown.draining.clone();
        let errands = |failure| Errands::new(failure, self.shutdown.work.clone(), stop());
        let rescuer = Rescuer {
            store: store(),
            identity: identity(),
            blame: self.acceptor.resume.as_ref().map(ResumeOptions::blame),
            recovery: recovery.clone(),
            leases: leases.clone(),
            pulse,
            clearance: self.clearance.clone(),
            errands: errands("a task could not be recovered"),
        };
        let deadlines = Deadlines {
            store: store(),
            identity: identity(),
            recovery: recovery.clone(),
            errands: errands("a deadline could not be enforced"),
            sets_deadlines: rules.run_for.or(rules.await_input_for).is_some(),
        };
        let notifier = Notifier {
            store: store(),
            identity: identity(),
            leases: leases.clone(),
            canceler: canceler.clone(),
            errands: errands("the agent could not be told that its task has ended"),
        };
        let (lease_period, has_receipts) = (committer.identity.lease_period, rules.has_receipts);
        tokio::spawn(rescuer.run(stop()));
        self.spawn_once_cleared(deadlines.run(stop()));
        self.spawn_once_cleared(notifier.run(stop()));
        tokio::spawn(Sweeper { store: store(), lease_period, has_receipts }.run(stop()));
    }

    fn start_claiming(&self, options: &RunOptions) {
        let Acceptor { kit, queue, tied, draining, .. } = &*self.acceptor;
        let Committer { store, identity, .. } = &kit.committer;
        let blame =
            options.resume.as_ref().map_or(Blame { max_attempts: i64::MAX }, ResumeOptions::blame);
        let has_tied_runs =
            options.resume.is_none() && (options.max_runs.is_some() || !options.lines.are_off());
        let claimer = Claimer {
            desk: Arc::new(ClaimDesk {
                kit: kit.clone(),
                queue: queue.clone(),
                tied: tied.clone(),
                blame,
                suspects: Arc::new(Semaphore::new(1)),
                draining: draining.clone(),
            }),
            resumer: Arc::new(Resumer { kit: kit.clone(), tied: tied.clone(), blame }),
            unblocker: Unblocker::new(
                store.db().clone(),
                identity.agent_name.clone(),
                kit.lines.clone(),
            ),
            has_tied_runs,
            last_served: None,
            share: (options.resume.is_some() && options.max_runs.is_none())
                .then(|| Share::new(Instant::now())),
        };
        // Tied runs can start nowhere else, so they are claimed during a drain too.
        let stop = if has_tied_runs { &self.no_runs_left } else { draining };
        self.spawn_once_cleared(claimer.run(stop.clone()));
        if cfg!(feature = "metrics") && options.resume.is_some() {
            let census = Census { store: kit.committer.store.clone(), queue: queue.clone() };
            tokio::spawn(census.run(draining.clone()));
        }
    }

    /// For the chores that act on this agent's tasks.
    fn spawn_once_cleared(&self, chore: impl Future<Output = ()> + Send + 'static) {
        let granted = self.clearance.clone().granted();
        tokio::spawn(async move {
            if granted.await {
                chore.await;
            }
        });
    }

    /// Ends the chores once the last run has finished by itself. Clients' streams stay open.
    pub async fn stop_when_idle(&self) {
        self.shutdown.work.wait().await;
        // From here on no run is claimed, but one may have been just before.
        self.shutdown.draining.cancel();
        self.shutdown.work.wait().await;
        self.no_runs_left.cancel();
    }

    /// Returns once this replica is off the list that operators see. Call it after a shutdown.
    pub async fn has_left(&self) {
        self.heartbeat_ended.cancelled().await;
    }
}
