; The handler that XLA calls for every program. It shares a program's tiles among threads.
; The structs are those of xla/ffi/api/c_api.h, which keeps their layout stable.

%List = type {i64, ptr, i64, ptr, ptr}                      ; size, extension, count, types, items
%Frame = type {i64, ptr, ptr, ptr, i32, %List, %List}       ; .., api, context, stage, args, results
%Metadata = type {i64, i64, ptr, i32, i32, i32, i64}        ; .., major, minor, traits, state's type
%Program = type {ptr, i64, i64, i64}                        ; run, tiles, workers, users
; run, tiles, args, results; then counts of tiles begun, tiles done, workers begun, and holders
%Job = type {ptr, i64, ptr, ptr, i64, i64, i64, i64}

@type_id = global i64 0
@instantiate = global ptr null  ; in Python: compiles a program when XLA loads it

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()

define void @retain(ptr %program) {
  %users = getelementptr %Program, ptr %program, i32 0, i32 3
  atomicrmw add ptr %users, i64 1 seq_cst
  ret void
}

define void @release(ptr %program) {
  %users = getelementptr %Program, ptr %program, i32 0, i32 3
  atomicrmw sub ptr %users, i64 1 seq_cst
  ret void
}

; Call the function in slot `%slot` of XLA's table. An error is dropped: it means that there is no
; thread pool, and then the caller takes every tile itself.
define internal i1 @ask(ptr %api, i64 %slot, ptr %arguments) {
  %entry = getelementptr ptr, ptr %api, i64 %slot
  %function = load ptr, ptr %entry
  %error = call ptr %function(ptr %arguments)
  %good = icmp eq ptr %error, null
  br i1 %good, label %done, label %drop
drop:
  %dropped = insertvalue {i64, ptr, ptr} {i64 24, ptr null, ptr null}, ptr %error, 2
  store {i64, ptr, ptr} %dropped, ptr %arguments
  %destroy.entry = getelementptr ptr, ptr %api, i64 8
  %destroy = load ptr, ptr %destroy.entry
  call void %destroy(ptr %arguments)
  br label %done
done:
  ret i1 %good
}

define internal void @work(ptr %job) {
  %run = load ptr, ptr %job
  %tiles.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %args.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %results.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %begun = getelementptr %Job, ptr %job, i32 0, i32 4
  %finished = getelementptr %Job, ptr %job, i32 0, i32 5
  %workers = getelementptr %Job, ptr %job, i32 0, i32 6
  %tiles = load i64, ptr %tiles.at
  %args = load ptr, ptr %args.at
  %results = load ptr, ptr %results.at
  %worker = atomicrmw add ptr %workers, i64 1 seq_cst
  br label %claim
claim:
  %tile = atomicrmw add ptr %begun, i64 1 seq_cst
  %left = icmp slt i64 %tile, %tiles
  br i1 %left, label %compute, label %done
compute:
  call void %run(ptr %args, ptr %results, i64 %tile, i64 %worker)
  atomicrmw add ptr %finished, i64 1 seq_cst
  br label %claim
done:
  ret void
}

; A helper may start after the call has returned, so the last to hold the job frees it.
define internal void @leave(ptr %job) {
  %holders = getelementptr %Job, ptr %job, i32 0, i32 7
  %before = atomicrmw sub ptr %holders, i64 1 seq_cst
  %last = icmp eq i64 %before, 1
  br i1 %last, label %free, label %done
free:
  call void @free(ptr %job)
  br label %done
done:
  ret void
}

define internal void @help(ptr %job) {
  call void @work(ptr %job)
  call void @leave(ptr %job)
  ret void
}

define ptr @handle(ptr %frame) {
  %request = alloca [6 x i64]
  %type = load i64, ptr @type_id
  %extension.at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.at
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %dispatch, label %extended
extended:
  %kind.at = getelementptr i64, ptr %extension, i64 1
  %kind = load i32, ptr %kind.at
  %query = icmp eq i32 %kind, 1
  br i1 %query, label %describe, label %dispatch
describe:
  %metadata.at = getelementptr ptr, ptr %extension, i64 3
  %metadata = load ptr, ptr %metadata.at
  %version.at = getelementptr %Metadata, ptr %metadata, i32 0, i32 3
  %type.at = getelementptr %Metadata, ptr %metadata, i32 0, i32 6
  store {i32, i32, i32} {i32 0, i32 3, i32 0}, ptr %version.at
  store i64 %type, ptr %type.at
  ret ptr null

dispatch:
  %stage.at = getelementptr %Frame, ptr %frame, i32 0, i32 4
  %stage = load i32, ptr %stage.at
  %loading = icmp eq i32 %stage, 0
  br i1 %loading, label %load, label %find
load:
  %callback = load ptr, ptr @instantiate
  %error = call ptr %callback(ptr %frame)
  ret ptr %error

find:
  %whole = load %Frame, ptr %frame
  %api = extractvalue %Frame %whole, 2
  %context = extractvalue %Frame %whole, 3
  %args = extractvalue %Frame %whole, 5, 4
  %results = extractvalue %Frame %whole, 6, 4
  %get = insertvalue {i64, ptr, ptr, i32, ptr, ptr}
                     {i64 48, ptr null, ptr null, i32 0, ptr @type_id, ptr null}, ptr %context, 2
  store {i64, ptr, ptr, i32, ptr, ptr} %get, ptr %request
  call i1 @ask(ptr %api, i64 14, ptr %request)
  %program.at = getelementptr ptr, ptr %request, i64 5
  %program.pointer = load ptr, ptr %program.at
  %program = load %Program, ptr %program.pointer
  %run = extractvalue %Program %program, 0
  %tiles = extractvalue %Program %program, 1
  %workers = extractvalue %Program %program, 2
  %job.0 = insertvalue %Job zeroinitializer, ptr %run, 0
  %job.1 = insertvalue %Job %job.0, i64 %tiles, 1
  %job.2 = insertvalue %Job %job.1, ptr %args, 2
  %job.3 = insertvalue %Job %job.2, ptr %results, 3
  %job.4 = insertvalue %Job %job.3, i64 %workers, 7
  %job = call ptr @malloc(i64 64)
  store %Job %job.4, ptr %job
  %finished = getelementptr %Job, ptr %job, i32 0, i32 5
  br label %recruit
recruit:
  %count = phi i64 [1, %find], [%next, %schedule], [%next, %refused]
  %next = add i64 %count, 1
  %short = icmp slt i64 %count, %workers
  br i1 %short, label %schedule, label %compute
schedule:
  %task.0 = insertvalue {i64, ptr, ptr, ptr, ptr}
                        {i64 40, ptr null, ptr null, ptr @help, ptr null}, ptr %context, 2
  %task.1 = insertvalue {i64, ptr, ptr, ptr, ptr} %task.0, ptr %job, 4
  store {i64, ptr, ptr, ptr, ptr} %task.1, ptr %request
  %accepted = call i1 @ask(ptr %api, i64 17, ptr %request)
  br i1 %accepted, label %recruit, label %refused
refused:
  call void @leave(ptr %job)
  br label %recruit

; The caller waits only for tiles that are being computed, so a busy pool cannot block it.
compute:
  call void @work(ptr %job)
  br label %check
check:
  %done = load atomic i64, ptr %finished seq_cst, align 8
  %all = icmp eq i64 %done, %tiles
  br i1 %all, label %return, label %wait
wait:
  call i32 @sched_yield()
  br label %check
return:
  call void @leave(ptr %job)
  ret ptr null
}
