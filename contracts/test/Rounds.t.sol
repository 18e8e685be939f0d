// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Federation as F} from "../Federation.sol";
import {Harness} from "./Harness.sol";

contract RoundsTest is Harness {
    function setUp() external {
        _begin(9);
    }

    function testTheLastExpectedUpdateClosesTheRound() external {
        _submit(A, 1);
        _submit(B, 1);
        _isAt(F.Phase.Open, 1);
        VM.expectEmit();
        emit F.Submitted(1, C, _cid(uint160(C)), 4e6);
        VM.expectEmit();
        emit F.RoundClosed(1);
        _submit(C, 1);
        _isAt(F.Phase.Closed, 1);
    }

    function testBadSubmissionsAreRefused() external {
        _refused(F.WrongRound.selector, abi.encode(2, 1));
        _submit(A, 2);
        _refused(F.WrongStatus.selector, abi.encode(D, F.Status.Unknown));
        _submit(D, 1);
        _refused(F.BadLength.selector, abi.encode(5));
        VM.prank(A);
        fed.submit(1, "short", 0);
        _submit(A, 1);
        _refused(F.AlreadyAnswered.selector, abi.encode(A));
        _submit(A, 1);
    }

    function testClosingTakesTheDeadlineAndEnoughUpdates() external {
        _submit(A, 1);
        _wait(DEADLINE_S - 1);
        _refused(F.BeforeDeadline.selector, abi.encode(_state().deadline));
        fed.closeRound(1);
        _wait(1);
        _refused(F.TooFewPeers.selector, abi.encode(1, 2));
        fed.closeRound(1);
        _submit(B, 1);
        VM.prank(D);
        fed.closeRound(1);
        _refused(F.WrongPhase.selector, abi.encode(F.Phase.Closed));
        _submit(C, 1);
    }

    function testASilentPeerCostsOneDeadline() external {
        _closeWithoutC();
        for (uint32 round = 2; round < 5; ++round) {
            _finalize(_result(round - 1));
            _submit(A, round);
            _submit(B, round);
            _isAt(F.Phase.Closed, round);
        }
    }

    function testAPeerThatIsBackIsAwaitedAgain(bool whileClosed) external {
        _closeWithoutC();
        if (whileClosed) _join(C, 0);
        _finalize(_result(1));
        if (!whileClosed) _join(C, 0);
        _refused(F.AlreadyExpected.selector, abi.encode(C));
        _join(C, 0);
        _submit(A, 2);
        _submit(B, 2);
        _isAt(F.Phase.Open, 2);
        _submit(C, 2);
        _isAt(F.Phase.Closed, 2);
    }

    function testAnUnexpectedUpdateTakesNobodysPlace() external {
        _closeWithoutC();
        _finalize(_result(1));
        _submit(C, 2);
        _submit(A, 2);
        _isAt(F.Phase.Open, 2);
        _submit(B, 2);
        _finalize(_result(2));
        VM.assertEq(_state().awaited, uint256(3), "awaited");
    }

    function testARoundWithTooFewPeersWaitsForANewcomer() external {
        _closeWithoutC();
        _finalize(_penalised(1, B, false));
        _submit(A, 2);
        _isAt(F.Phase.Open, 2);
        _admit(D, 1, "late");
        _join(D, STAKE);
        _submit(D, 2);
        _isAt(F.Phase.Closed, 2);
    }

    function testAResultNamesOnlySubmittersInOrder() external {
        _closeWithoutC();
        F.Result memory result = _scored(1, 1, 1);
        result.scores[1].peer = C;
        _notBooked(result, F.DidNotSubmit.selector, abi.encode(C));
        result.scores[1].peer = A;
        _notBooked(result, F.OutOfOrder.selector, abi.encode(A));
        _notBooked(_penalised(1, C, true), F.DidNotSubmit.selector, abi.encode(C));
        result = _result(1);
        result.penalties = new F.Penalty[](2);
        result.penalties[0] = result.penalties[1] = F.Penalty(A, true);
        _notBooked(result, F.OutOfOrder.selector, abi.encode(A));
    }

    function testAResultHoldsTwoCids() external {
        _submitAll(1);
        F.Result memory result = _result(1);
        result.report = "";
        _notBooked(result, F.BadLength.selector, abi.encode(0));
        result.model = "short";
        _notBooked(result, F.BadLength.selector, abi.encode(5));
    }

    function testAVoteIsForAggregatorsAndBooksNothing() external {
        address aggregator = VM.addr(KEY_LOW);
        _refused(F.WrongPhase.selector, abi.encode(F.Phase.Open));
        VM.prank(aggregator);
        fed.vote(_result(1), "signature");
        _submitAll(1);
        _refused(F.NotAggregator.selector, abi.encode(this));
        fed.vote(_result(1), "signature");
        VM.expectEmit();
        emit F.Voted(_result(1), "signature");
        VM.prank(aggregator);
        fed.vote(_result(1), "signature");
        _isAt(F.Phase.Closed, 1);
    }

    function _closeWithoutC() private {
        _submit(A, 1);
        _submit(B, 1);
        _wait(DEADLINE_S);
        fed.closeRound(1);
    }

    function _notBooked(F.Result memory result, bytes4 selector, bytes memory values) private {
        bytes[] memory signatures = _quorum(result);
        _refused(selector, values);
        fed.finalize(result, signatures);
    }
}
