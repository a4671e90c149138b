//! Databases as people host them: small plans, poolers, clusters and providers' URLs.

mod connections;
mod cost;
mod failover;
mod health;
mod pooler;
mod roles;
#[cfg(feature = "cli")]
mod settings;
#[cfg(feature = "cli")]
mod setup;
mod timeouts;
#[cfg(feature = "tls")]
mod tls;
mod urls;

use url::Url;

use crate::support::role::{READ_AND_WRITE, Role};
use crate::support::*;

impl Role<'_> {
    async fn alter(&self, change: &str) {
        self.admin.execute(&format!("ALTER ROLE {} {change}", self.name)).await;
    }

    async fn backends(&self) -> i64 {
        backends(self.admin, &format!("usesysid = '{}'::regrole", self.name)).await
    }
}

async fn backends(db: &Db, condition: &str) -> i64 {
    db.rows_in(&format!("pg_stat_activity WHERE datname = current_database() AND {condition}"))
        .await
}

/// For the sessions that start from now on.
async fn set_default(db: &Db, setting: &str) {
    let name = &db.texts("SELECT current_database()::text").await[0];
    db.execute(&format!("ALTER DATABASE {name} SET {setting}")).await;
}

/// Changes a setting of a server that is the test's own.
async fn configure(server: &Db, name: &str, value: &str) {
    server.execute(&format!("ALTER SYSTEM SET {name} = '{value}'")).await;
    server.execute("SELECT pg_reload_conf()").await;
    let show = format!("SELECT current_setting('{name}')");
    eventually("the setting holds", async || server.texts(&show).await == [value]).await;
}

/// The host and the port.
fn address(url: &str) -> String {
    let url = Url::parse(url).unwrap();
    format!("{}:{}", url.host_str().unwrap(), url.port().unwrap_or(5432))
}

/// The URL of `db` with other hosts and parameters.
fn url_with(db: &Db, hosts: &str, parameters: &str) -> String {
    let url = Url::parse(&db.url).unwrap();
    let (user, password) = (url.username(), url.password().unwrap_or_default());
    format!("postgres://{user}:{password}@{hosts}{}?{parameters}", url.path())
}
