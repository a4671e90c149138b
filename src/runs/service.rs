//! Puts the parts of this folder together, starts the chores, and gives the handler what it needs.

use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::accept::Acceptor;
use super::agent::DurableAgent;
use super::cancel::Canceler;
use super::chores::claimer::Claimer;
use super::chores::deadlines::Deadlines;
use super::chores::heartbeat::Heartbeat;
use super::chores::pace::TrustedBeats;
use super::chores::parked::ParkedKeeper;
use super::chores::rescuer::Rescuer;
use super::chores::sweeper::{Sweeper, delete_heartbeats};
use super::commit::Committer;
use super::driver::DriverKit;
use super::identity::Identity;
use super::leases::Leases;
use super::options::RunOptions;
use super::queue::RunQueue;
use super::recovery::Recovery;
use super::resume::Resumer;
use super::shutdown::Shutdown;
use super::turn_draft::TurnRules;
use crate::{Result, SqlTaskStore};

pub(crate) struct Runs {
    pub acceptor: Arc<Acceptor>,
    pub canceler: Arc<Canceler>,
    pub shutdown: Shutdown,
    /// The other chores stop as soon as a shutdown begins, but the heartbeat outlasts the last run.
    stop_heartbeat: CancellationToken,
}

impl Runs {
    pub fn start(
        agent: Arc<dyn DurableAgent>,
        store: &SqlTaskStore,
        identity: &Arc<Identity>,
        options: RunOptions,
    ) -> Self {
        let shutdown = Shutdown::new();
        let leases = Leases::new(shutdown.work.clone());
        let queue = RunQueue::new(store.clone(), identity.agent_name.clone(), &options);
        let canceler = Arc::new(Canceler {
            store: store.clone(),
            agent: agent.clone(),
            identity: identity.clone(),
            leases: leases.clone(),
            work: shutdown.work.clone(),
        });
        let recovery = Arc::new(Recovery {
            store: store.clone(),
            identity: identity.clone(),
            queue: queue.clone(),
            canceler: canceler.clone(),
            resumes: options.resume.is_some(),
            await_input_for: options.await_input_for,
        });
        let rules = TurnRules {
            max_task_bytes: store.shared.options.max_task_bytes,
            max_checkpoint_bytes: options.resume.as_ref().map(|it| it.max_checkpoint_bytes),
            run_for: options.run_for,
            await_input_for: options.await_input_for,
            lease_ms: identity.lease_ms(),
            has_receipts: options.deduplicate_for.is_some(),
        };
        let stopping = shutdown.stopping.clone();
        let committer = Committer { store: store.clone(), identity: identity.clone(), stopping };
        let kit =
            DriverKit { agent, rules, leases, committer, recovery, canceler: canceler.clone() };
        let acceptor = Arc::new(Acceptor {
            identity: identity.clone(),
            kit: Arc::new(kit),
            queue,
            resume: options.resume,
            draining: shutdown.draining.clone(),
        });
        let stop_heartbeat = shutdown.stopped.child_token();
        let runs = Self { acceptor, canceler, shutdown, stop_heartbeat };
        runs.start_lease_chores(store);
        runs.start_queue_chores(store);
        runs
    }

    /// The heartbeat, and the two chores that it wakes.
    fn start_lease_chores(&self, store: &SqlTaskStore) {
        let Acceptor { identity, kit, .. } = &*self.acceptor;
        let heartbeat = Heartbeat {
            db: store.db().clone(),
            identity: identity.clone(),
            leases: kit.leases.clone(),
            trusted_beats: watch::Sender::default(),
        };
        let beats = || TrustedBeats {
            beats: heartbeat.trusted_beats.subscribe(),
            lease_period: identity.lease_period,
        };
        let rescuer =
            Rescuer { store: store.clone(), recovery: kit.recovery.clone(), beats: beats() };
        let sweeper = Sweeper {
            store: store.clone(),
            identity: identity.clone(),
            leases: kit.leases.clone(),
            canceler: self.canceler.clone(),
            has_receipts: kit.rules.has_receipts,
            beats: beats(),
        };
        tokio::spawn(heartbeat.run(self.stop_heartbeat.clone()));
        tokio::spawn(rescuer.run(self.shutdown.draining.clone()));
        tokio::spawn(sweeper.run(self.shutdown.draining.clone()));
    }

    /// The chores for turns that wait in the database. Each starts only if the options need it.
    fn start_queue_chores(&self, store: &SqlTaskStore) {
        let Acceptor { identity, kit, queue, resume, draining } = &*self.acceptor;
        let agent_name = || identity.agent_name.clone();
        if let Some(resume) = resume {
            let max_attempts = resume.max_attempts;
            let resumer = Resumer { kit: kit.clone(), max_attempts, draining: draining.clone() };
            let claimer = Claimer {
                store: store.clone(),
                agent_name: agent_name(),
                queue: queue.clone(),
                resumer: Arc::new(resumer),
            };
            let keeper = ParkedKeeper { store: store.clone(), agent_name: agent_name() };
            tokio::spawn(claimer.run(self.shutdown.draining.clone()));
            tokio::spawn(keeper.run(self.shutdown.draining.clone()));
        }
        if resume.is_some() || kit.rules.await_input_for.is_some() {
            let deadlines = Deadlines {
                store: store.clone(),
                agent_name: agent_name(),
                recovery: kit.recovery.clone(),
                work: self.shutdown.work.clone(),
            };
            tokio::spawn(deadlines.run(self.shutdown.draining.clone()));
        }
    }

    /// Ends the chores once the last run has finished by itself. Clients' streams stay open.
    pub async fn stop_when_idle(&self) {
        self.shutdown.work.wait().await;
        // From here on no run is claimed, but one may have been just before.
        self.shutdown.draining.cancel();
        self.shutdown.work.wait().await;
        self.stop_heartbeat.cancel();
    }

    /// Takes this replica off the list that operators see. Call it after a shutdown.
    pub async fn leave(&self) -> Result<()> {
        delete_heartbeats(self.canceler.store.db(), &self.acceptor.identity, true).await
    }
}
