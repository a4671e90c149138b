//! Generated conversations: requests, valid and invalid, each with the script that its agent follows.

use a2a::{Role, TaskState};
use proptest::bool::weighted;
use proptest::collection::vec;
use proptest::option::of as maybe;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::arbitrary::STATES;

#[derive(Debug, Clone)]
pub enum Step {
    Send(Request),
    Cancel {
        target: Target,
        has_metadata: bool,
        script: Vec<Act>,
    },
    Get {
        target: Target,
        history_length: Option<i32>,
    },
    Subscribe(Target),
    /// Lets an agent that has paused go on.
    Resume,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Target {
    New,
    /// The task that the agent last ran.
    Current,
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    Blocking,
    Streaming,
}

#[derive(Debug, Clone)]
pub struct Request {
    pub target: Target,
    pub mode: Mode,
    pub role: Role,
    /// Whether it matches the task's depends on how the task began.
    pub context_id: Option<&'static str>,
    pub history_length: Option<i32>,
    /// Metadata, a tenant and a header.
    pub has_extras: bool,
    pub has_push_config: bool,
    pub script: Vec<Act>,
}

impl Request {
    pub fn plain(target: Target, mode: Mode, script: &[Act]) -> Self {
        Self {
            target,
            mode,
            role: Role::User,
            context_id: None,
            history_length: None,
            has_extras: false,
            has_push_config: false,
            script: script.to_vec(),
        }
    }
}

/// Ids and metadata keys come from small sets, so that they often meet.
#[derive(Debug, Clone, PartialEq)]
pub enum Act {
    Status {
        state: TaskState,
        message_id: Option<u8>,
        has_time: bool,
    },
    Chunk {
        artifact_id: u8,
        append: Option<bool>,
        parts: usize,
        metadata_key: Option<u8>,
    },
    /// It starts from the task that the agent was given, or else from nothing.
    Task {
        state: TaskState,
        is_blank: bool,
        artifact_ids: Vec<u8>,
        metadata_key: Option<u8>,
    },
    /// A bare message.
    Reply,
    /// A status for another task.
    Stray,
    Fail,
    /// Waits, while the case goes on with its next steps.
    Pause,
}

impl Act {
    pub fn status(state: TaskState) -> Self {
        Self::Status { state, message_id: None, has_time: false }
    }
}

/// `push_share` of the messages carry a push config.
pub fn case(push_share: f64) -> impl Strategy<Value = Vec<Step>> {
    let old = || prop_oneof![9 => Just(Target::Current), 1 => Just(Target::Unknown)];
    let any_target = prop_oneof![1 => Just(Target::New), 6 => old()];
    let step = prop_oneof![
        8 => request(any_target, push_share).prop_map(Step::Send),
        2 => (old(), any::<bool>(), cancel_script())
            .prop_map(|(target, has_metadata, script)| Step::Cancel { target, has_metadata, script }),
        1 => (old(), history_length())
            .prop_map(|(target, history_length)| Step::Get { target, history_length }),
        1 => old().prop_map(Step::Subscribe),
        1 => Just(Step::Resume),
    ];
    (request(Just(Target::New), push_share), vec(step, 0..6))
        .prop_map(|(first, rest)| [Step::Send(first)].into_iter().chain(rest).collect())
}

fn history_length() -> impl Strategy<Value = Option<i32>> {
    maybe(0..4)
}

prop_compose! {
    fn request(target: impl Strategy<Value = Target>, push_share: f64)(
        target in target,
        mode in select(vec![Mode::Blocking, Mode::Streaming]),
        role in prop_oneof![30 => Just(Role::User), 1 => select(vec![Role::Agent, Role::Unspecified])],
        context_id in prop_oneof![12 => Just(None), 4 => Just(Some("a")), 1 => Just(Some("b"))],
        history_length in history_length(),
        has_extras in any::<bool>(),
        has_push_config in weighted(push_share),
        script in script(),
    ) -> Request {
        let script = as_both_serve_alike(script, target, mode);
        Request { target, mode, role, context_id, history_length, has_extras, has_push_config, script }
    }
}

fn script() -> impl Strategy<Value = Vec<Act>> {
    let act = prop_oneof![40 => event(), 4 => Just(Act::Pause)];
    let after_reply = vec(event(), 0..2).prop_map(|rest| [vec![Act::Reply], rest].concat());
    prop_oneof![8 => vec(act, 0..6), 1 => after_reply]
}

/// Leaves out the time before an answer's first status, what follows a question that a sender blocks
/// on, and an open turn that waits for a message.
fn as_both_serve_alike(acts: Vec<Act>, target: Target, mode: Mode) -> Vec<Act> {
    let begins_with_status = matches!(acts.first(), Some(Act::Status { .. }));
    let start =
        (target != Target::New && !begins_with_status).then(|| Act::status(TaskState::Working));
    let (mut script, mut is_interrupted) = (Vec::new(), false);
    for act in start.into_iter().chain(acts) {
        if act == Act::Pause && std::mem::take(&mut is_interrupted) {
            script.push(Act::status(TaskState::Working));
        }
        script.push(act.clone());
        if let Act::Status { state, .. } | Act::Task { state, .. } = act {
            is_interrupted = matches!(state, TaskState::InputRequired | TaskState::AuthRequired);
            if state == TaskState::InputRequired && mode == Mode::Blocking {
                break;
            }
        }
    }
    script
}

/// It never fails, since only the SDK would tell the client of that.
fn cancel_script() -> impl Strategy<Value = Vec<Act>> {
    let whole_chunk =
        chunk().prop_filter("appends", |it| !matches!(it, Act::Chunk { append: Some(true), .. }));
    let act = prop_oneof![2 => status(Just(TaskState::Canceled)), 1 => whole_chunk];
    vec(act, 0..3)
}

fn event() -> impl Strategy<Value = Act> {
    let task = (state(), weighted(0.3), vec(0..2u8, 0..3), maybe(0..2u8)).prop_map(
        |(state, is_blank, artifact_ids, metadata_key)| Act::Task {
            state,
            is_blank,
            artifact_ids,
            metadata_key,
        },
    );
    prop_oneof![
        18 => status(state()),
        24 => chunk(),
        8 => task,
        1 => Just(Act::Reply),
        1 => Just(Act::Stray),
        1 => Just(Act::Fail),
    ]
}

fn state() -> impl Strategy<Value = TaskState> {
    prop_oneof![6 => select(&STATES[2..5]), 2 => select(&STATES[..])]
}

fn status(state: impl Strategy<Value = TaskState>) -> impl Strategy<Value = Act> {
    (state, maybe(0..3u8), any::<bool>()).prop_map(|(state, message_id, has_time)| Act::Status {
        state,
        message_id,
        has_time,
    })
}

fn chunk() -> impl Strategy<Value = Act> {
    let artifact_id = prop_oneof![4 => Just(0), 1 => Just(1)];
    let append = select(vec![None, Some(false), Some(true)]);
    (artifact_id, append, 0..3usize, maybe(0..2u8)).prop_map(
        |(artifact_id, append, parts, metadata_key)| Act::Chunk {
            artifact_id,
            append,
            parts,
            metadata_key,
        },
    )
}
