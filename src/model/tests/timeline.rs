use super::*;
use crate::model::reason::Reason;
use crate::model::timeline::Cause;
use crate::model::write::Progress;

#[test]
fn a_commit_of_several_statuses_records_each_change() {
    use TaskState::{AuthRequired, Failed, Working};
    let table: [(&[TaskState], Option<Cause>, &[&str]); 6] = [
        (&[], None, &[]),
        (&[Working], None, &[]),
        (&[], Some(Cause::Claim), &["working claim"]),
        (&[AuthRequired, AuthRequired], None, &["auth-required agent"]),
        (&[AuthRequired, Working], None, &["auth-required agent", "working agent"]),
        (
            &[AuthRequired, Failed],
            Some(Cause::Handler(Reason::Shutdown)),
            &["auth-required agent", "failed shutdown"],
        ),
    ];
    for (states, cause, expected) in table {
        let view = running(task(Working));
        let mut draft = draft_of(&view);
        states.iter().for_each(|state| draft.apply(status_event(state.clone()), NOW).unwrap());
        let progress = Progress { cause, ..draft.take_progress(NEW_WRITE, NOW).unwrap() };
        let advance = write(Op::Advance(progress.into()));
        let write = Write { keep_timeline: true, ..advance };
        let mutation = mutation(plan_write(&write, Some(&view), None));
        let entries = mutation.related().unwrap().timeline.iter();
        let entries = Vec::from_iter(entries.map(|it| format!("{} {}", it.state, it.cause)));
        assert_eq!(entries, expected, "{states:?}");
    }
}
