//! Trouble with the database while every replica lives. No run may fail, and no client be cut off.

use a2a::TaskState;

use super::agent::Script;
use super::evidence::{End, Evidence, Request};
use super::server::Order;
use super::{Cluster, Replica, Server};
use crate::support::proxy::Proxy;
use crate::support::standby::Replicated;
use crate::support::*;

on_both!(runs_go_on_while_the_applications_pool_is_used_up);

/// Its lease is long enough for its heartbeat to keep up on a loaded machine.
fn server(db: &Db) -> Server {
    Server { lease_ms: 2000, ..Server::on(&db.url) }
}

/// The first replica has all the runs. The others are idle, and would recover any that expired.
async fn cluster_with_runs(server: Server) -> Cluster {
    let cluster = Cluster::start(server).await;
    let scripts = [Script::BUSY, Script::SILENT].repeat(5);
    futures::future::join_all(scripts.iter().map(|it| cluster.start_watched_turn(0, *it))).await;
    cluster
}

async fn assert_all_complete(cluster: Cluster) -> Evidence {
    let evidence = cluster.finish().await;
    let states = Vec::from_iter(evidence.tasks.iter().map(|task| task.status.state.clone()));
    assert_eq!(states, vec![TaskState::Completed; 10]);
    for call in &evidence.calls {
        assert!(matches!(call.end, End::Closed), "{:?}: {:?}", call.request, call.end);
    }
    evidence
}

async fn runs_go_on_while_the_applications_pool_is_used_up(db: &Db) {
    let mut cluster = cluster_with_runs(Server { shares_pool: true, ..server(db) }).await;
    cluster.replicas[0].order(Order::UseUpPool).await;
    cluster.pass_lease_periods(3).await;
    cluster.replicas[0].order(Order::FreePool).await;
    // The heartbeat's connection must not depend on the threads that the pool's do.
    cluster.replicas[0].order(Order::BlockThreads { ms: 2 * cluster.server.lease_ms }).await;
    assert_all_complete(cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn own_server_runs_outlast_a_synchronous_standby_that_is_away_for_six_lease_periods() {
    let servers = Replicated::start().await;
    servers.make_synchronous().await;
    let cluster = cluster_with_runs(server(&servers.db)).await;
    servers.cut_off_standby().await;
    cluster.pass_lease_periods(6).await;
    assert!(servers.db.rows_in("pg_stat_activity WHERE wait_event = 'SyncRep'").await > 0);
    servers.reconnect_standby().await;
    // Every lease has expired by now, and a hasty replica gets its chance to act on that.
    cluster.pass_lease_periods(1).await;
    assert_all_complete(cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Postgres: run scripts/test"]
async fn own_server_runs_finish_whole_when_a_standby_that_is_a_second_behind_is_promoted() {
    let mut servers = Replicated::start().await;
    let mut cluster = cluster_with_runs(server(&servers.db)).await;
    servers.until_caught_up().await;
    servers.cut_off_standby().await;
    pause(1000).await;
    // The subscribers of each busy run must have seen chunks that the standby lacks.
    let mut ahead = Vec::new();
    eventually("subscribers are ahead of the standby", async || {
        ahead.clear();
        let kept = servers.standby().texts("SELECT id || ' ' || version FROM a2a_tasks").await;
        cluster.journal.read(|calls| {
            for (index, call) in calls.iter().enumerate() {
                let Request::Subscribe { task_id } = &call.request else { continue };
                let version = kept.iter().find_map(|it| it.strip_prefix(task_id)).unwrap();
                if call.chunks_seen() > version.trim().parse().unwrap() {
                    ahead.push(index);
                }
            }
        });
        ahead.len() == 5 * cluster.replicas.len()
    })
    .await;
    servers.fail_over().await;
    cluster.evidence.has_lost_commits = true;
    cluster.pass_lease_periods(2).await;

    let calls = assert_all_complete(cluster).await.calls;
    for call in ahead.into_iter().map(|index| &calls[index]) {
        assert!(call.snapshots_seen() > 1, "{:?} got no new snapshot", call.request);
    }
}

mod on_a_server {
    use super::*;

    on_postgres!(
        runs_go_on_where_the_default_isolation_is_serializable,
        the_heartbeat_commits_where_logging_in_takes_longer_than_a_beat_may,
    );

    async fn the_heartbeat_commits_where_logging_in_takes_longer_than_a_beat_may(db: &Db) {
        let proxy = Proxy::start(&db.url).await;
        proxy.set_login_delay(1500);
        let _replica = Replica::start(&Server::on(&proxy.url)).await;
        eventually("a beat commits", async || db.rows_in("a2a_heartbeats").await == 1).await;
    }

    async fn runs_go_on_where_the_default_isolation_is_serializable(db: &Db) {
        let name = db.texts("SELECT current_database()::text").await.remove(0);
        let setting = "default_transaction_isolation = serializable";
        db.execute(&format!("ALTER DATABASE {name} SET {setting}")).await;
        let cluster = cluster_with_runs(server(db)).await;
        // A beat that takes a while overlaps with other replicas' beats, and with their reads of it.
        db.execute(
            "CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS \
             'BEGIN PERFORM pg_sleep(0.15); RETURN NULL; END'; \
             CREATE TRIGGER dawdle BEFORE UPDATE ON a2a_heartbeats \
             EXECUTE FUNCTION dawdle()",
        )
        .await;
        cluster.pass_lease_periods(3).await;
        assert_all_complete(cluster).await;
    }
}
