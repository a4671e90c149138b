//! The SDK's `PushConfigStore`.

use a2a::TaskPushNotificationConfig;
use a2a::error_code::*;
use a2a_server::{InMemoryPushConfigStore, PushConfigStore};

use crate::support::*;

on_both!(
    configs_keep_the_in_memory_stores_rules,
    a_config_needs_its_task_and_goes_with_it,
    fifty_fit_even_under_a_race,
    a_config_fits_up_to_its_size,
);

async fn configs_keep_the_in_memory_stores_rules(db: &Db) {
    let store = db.store().await;
    store.put(working("t")).await.unwrap();
    let (ours, theirs) = (store.push_configs(), InMemoryPushConfigStore::new());
    for configs in [&ours as &dyn PushConfigStore, &theirs] {
        let unnamed = TaskPushNotificationConfig { id: None, ..push_config("t", "") };
        let named = configs.save(unnamed).await.unwrap();
        let id = named.id.clone().unwrap();
        assert_eq!(configs.get("t", &id).await.unwrap(), named);

        let replacement = TaskPushNotificationConfig { token: Some("\0".into()), ..named };
        configs.save(replacement.clone()).await.unwrap();
        assert_eq!(configs.list("t").await.unwrap(), [replacement]);
        let no_url = TaskPushNotificationConfig { url: String::new(), ..push_config("t", "x") };
        assert_eq!(code(configs.save(no_url).await), INVALID_PARAMS);

        configs.save(push_config("t", "second")).await.unwrap();
        for _ in 0..2 {
            configs.delete("t", &id).await.unwrap();
        }
        assert_eq!(code(configs.get("t", &id).await), TASK_NOT_FOUND);
        assert_eq!(configs.list("t").await.unwrap(), [push_config("t", "second")]);
        configs.delete_all("t").await.unwrap();
        assert_eq!(configs.list("t").await.unwrap(), []);
        assert_eq!(configs.list("missing").await.unwrap(), []);
        configs.delete("missing", "x").await.unwrap();
    }
    assert_eq!(store.record("t").await.unwrap().unwrap().stored.version, 1);
}

async fn a_config_needs_its_task_and_goes_with_it(db: &Db) {
    let store = db.store().await;
    let configs = store.push_configs();
    assert_eq!(code(configs.save(push_config("t", "c")).await), TASK_NOT_FOUND);
    store.put(working("t")).await.unwrap();
    configs.save(push_config("t", "c")).await.unwrap();
    store.delete("t").await.unwrap();
    store.put(working("t")).await.unwrap();
    assert_eq!(configs.list("t").await.unwrap(), []);
}

async fn fifty_fit_even_under_a_race(db: &Db) {
    let stores = [db.store().await, db.store().await];
    stores[0].put(working("t")).await.unwrap();
    let save =
        async |n: usize| stores[n % 2].push_configs().save(push_config("t", &n.to_string())).await;
    let (saved, refused): (Vec<_>, Vec<_>) =
        futures::future::join_all((0..70).map(save)).await.into_iter().partition(Result::is_ok);
    assert_eq!((saved.len(), db.rows_in("a2a_push_configs").await), (50, 50));
    assert!(refused.into_iter().all(|refusal| code(refusal) == INVALID_PARAMS));
    stores[0].push_configs().save(saved[0].clone().unwrap()).await.unwrap();
}

async fn a_config_fits_up_to_its_size(db: &Db) {
    let store = db.store().await;
    store.put(working("t")).await.unwrap();
    let mut config = push_config("t", "c");
    config.url += &"x".repeat((64 << 10) - exactly(&config).len());
    store.push_configs().save(config.clone()).await.unwrap();
    config.url.push('x');
    assert_eq!(code(store.push_configs().save(config).await), INVALID_PARAMS);
}
