//! An application with a table and a pool of its own, on either database.

use a2a_sql_store::{Backend, SqlTaskStore, StoreOptions};
use sqlx::{AssertSqlSafe, Pool};

use crate::support::*;

pub trait Shop: Backend {
    async fn book(connection: &mut Self::Connection, item: &str) -> sqlx::Result<()>;

    async fn store_on(pool: Pool<Self>) -> SqlTaskStore;
}

macro_rules! shop {
    ($($database:ty: $connect:ident),*) => {$(
        impl Shop for $database {
            async fn book(connection: &mut Self::Connection, item: &str) -> sqlx::Result<()> {
                let sql = AssertSqlSafe(format!("INSERT INTO orders VALUES ('{item}')"));
                sqlx::query(sql).execute(connection).await.map(drop)
            }

            async fn store_on(pool: Pool<Self>) -> SqlTaskStore {
                StoreOptions::new().$connect(pool).await.unwrap()
            }
        }
    )*};
}

shop!(sqlx::Sqlite: connect_sqlite_pool, sqlx::Postgres: connect_postgres_pool);

pub async fn open<DB: Shop>(db: &Db) -> Pool<DB> {
    db.store().await.close().await;
    db.execute("CREATE TABLE orders (item TEXT PRIMARY KEY)").await;
    Pool::connect(&db.url).await.unwrap()
}

pub async fn orders(db: &Db) -> Vec<String> {
    db.texts("SELECT item FROM orders ORDER BY item").await
}

/// As `on_both!`, for tests that also take the application's pool.
macro_rules! in_both_shops {
    ($($name:ident),* $(,)?) => {
        mod sqlite {$(
            #[tokio::test(flavor = "multi_thread")]
            async fn $name() {
                let db = crate::support::Db::sqlite();
                super::$name(&db, &crate::resuming::shop::open::<sqlx::Sqlite>(&db).await).await
            }
        )*}
        mod postgres {$(
            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs Postgres: run scripts/test"]
            async fn $name() {
                let db = crate::support::Db::postgres().await;
                super::$name(&db, &crate::resuming::shop::open::<sqlx::Postgres>(&db).await).await
            }
        )*}
    };
}

pub(crate) use in_both_shops;
