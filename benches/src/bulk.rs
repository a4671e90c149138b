//! A million tasks, and steady churn.

use std::time::{Duration, Instant};

use a2a::{Task, TaskState};
use a2a_server::TaskStore;
use a2a_sql_store::{ExportFormat, ImportOptions, Retention, SqlTaskStore};
use anyhow::{Result, bail, ensure};
use tokio::fs::File;

use crate::contender::{Contender, Durability, Store};
use crate::data;
use crate::lists::{completed_page, first_page, load, time_pages};
use crate::place::{Kind, Place, megabytes};
use crate::report::{self, figure, median};

const MILLION: usize = 1_000_000;
const FEW: usize = 10_000;

/// Runs in a process of its own, and prints its rate and peak memory.
pub async fn job(arguments: &[String]) -> Result<()> {
    let [name, url, file] = arguments else { bail!("a job is a name, a URL and a file") };
    let (store, started) = (SqlTaskStore::connect(url).await?, Instant::now());
    let tasks = match name.as_str() {
        "write" => {
            // One in ten stays open, so that the cache fills as well.
            let open = |task| Task { status: data::status(TaskState::InputRequired), ..task };
            let task = |n| if n % 10 == 0 { open(data::stored(n)) } else { data::stored(n) };
            load(&Store::Sdk(Box::new(store.clone())), (0..MILLION).map(task), 1000).await?;
            store.stats().writes
        }
        "export" => store.export(ExportFormat::Backup, File::create(file).await?, |_| {}).await?,
        _ => store.import(File::open(file).await?, &ImportOptions::new(), |_| {}).await?.created,
    };
    ensure!(tasks as usize == MILLION);
    let rate = tasks as f64 / started.elapsed().as_secs_f64();
    print!("{} in {} MB", figure(rate), figure(megabytes("VmHWM:")?));
    store.close().await;
    Ok(())
}

async fn run_job(name: &str, place: &Place, file: &std::path::Path) -> Result<String> {
    let mut command = tokio::process::Command::new(std::env::current_exe()?);
    let output = command.args(["--job", name, &place.url]).arg(file).output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

pub async fn million(kind: Kind, rounds: usize) -> Result<()> {
    let (large, small, copy) =
        (Place::new(kind).await?, Place::new(kind).await?, Place::new(kind).await?);
    let file = copy.folder.path().join("tasks.backup");
    let work = "Write 1,000,000 tasks (tasks/s in peak memory)";
    report::note(work, run_job("write", &large, &file).await?);

    let open = |place| Contender::Ours.open(place, Durability::Full);
    let stores = [open(&small).await?, open(&large).await?];
    load(&stores[0], (0..FEW).map(data::stored), 256).await?;
    small.settle().await?;
    large.settle().await?;
    for (work, listing, tenths) in [
        ("... first page of 10,000, and of those (ms)", first_page(), 10),
        ("... the same by state", completed_page(), 9),
    ] {
        let listings = [FEW, MILLION].map(|tasks| (listing.clone(), tasks / 10 * tenths));
        let times = time_pages(&stores, &listings, rounds * 5).await?;
        let [few, million] = [0, 1].map(|n| median(&times[n]));
        report::note(
            work,
            format!("{}, {} ({}x)", figure(few), figure(million), figure(million / few)),
        );
    }
    drop(stores);

    report::note("... export them", run_job("export", &large, &file).await?);
    large.remove().await?;
    report::note("... import that backup", run_job("import", &copy, &file).await?);
    small.remove().await?;
    copy.remove().await
}

/// 500 tasks a second, each kept for 20 s. Postgres reuses space only after autovacuum, which by
/// default comes once a minute.
pub async fn churn(kind: Kind) -> Result<()> {
    let place = Place::new(kind).await?;
    let retention =
        Retention::new().ended_for(Duration::from_secs(20)).sweep_interval(Duration::from_secs(5));
    let store = SqlTaskStore::options().retention(retention).connect(&place.url).await?;
    let lifecycle = async |n| {
        let ended = data::stored(n);
        let working = Task { status: data::status(TaskState::Working), ..ended.clone() };
        store.create(Task { artifacts: None, ..working.clone() }).await?;
        store.update(working).await?;
        store.update(ended).await
    };
    let (mut ticks, mut sizes) = (tokio::time::interval(Duration::from_millis(100)), Vec::new());
    for _minute in 0..if kind == Kind::Sqlite { 3 } else { 8 } {
        for _ in 0..600 {
            ticks.tick().await;
            futures::future::try_join_all((0..50).map(&lifecycle)).await?;
        }
        sizes.push(format!("{:.0}", store.status().await?.bytes_on_disk as f64 / 1e6));
    }
    report::note("Size after each minute of churn (MB)", sizes.join(", "));
    store.close().await;
    place.remove().await
}
