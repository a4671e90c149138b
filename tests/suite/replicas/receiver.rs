//! A webhook on loopback that keeps what it hears, and that can refuse some of it.

use std::sync::{Arc, Mutex};

use a2a::{StreamResponse, TaskPushNotificationConfig};
use a2a_server::HttpPushSenderConfig;
use axum::Router;
use axum::http::StatusCode;

use crate::support::{push_config, wire};

pub struct Receiver {
    url: String,
    heard: Arc<Mutex<Vec<StreamResponse>>>,
}

impl Receiver {
    /// It answers 500 to the first call whose body contains `refused`.
    pub async fn start(refused: Option<&'static str>) -> Self {
        let heard = Arc::<Mutex<Vec<_>>>::default();
        let (sink, refused) = (heard.clone(), Arc::new(Mutex::new(refused)));
        let receive = move |body: String| async move {
            sink.lock().unwrap().push(serde_json::from_str(&body).unwrap());
            match refused.lock().unwrap().take_if(|text| body.contains(*text)) {
                Some(_) => StatusCode::INTERNAL_SERVER_ERROR,
                None => StatusCode::OK,
            }
        };
        Self { url: wire::serve(Router::new().fallback(receive)).await, heard }
    }

    pub fn config(&self, task_id: &str) -> TaskPushNotificationConfig {
        TaskPushNotificationConfig { url: self.url.clone(), ..push_config(task_id, "hook") }
    }

    /// What it has heard since this was last called.
    pub fn take(&self) -> Vec<StreamResponse> {
        std::mem::take(&mut self.heard.lock().unwrap())
    }
}

/// The settings of a sender that may call loopback.
pub fn local_sender() -> HttpPushSenderConfig {
    HttpPushSenderConfig { validate_urls: false, ..Default::default() }
}
