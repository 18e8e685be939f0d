// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Federation as F} from "../Federation.sol";
import {Harness} from "./Harness.sol";

contract EndingTest is Harness {
    function setUp() external {
        _begin(9);
    }

    function testTheLastRoundEndsItAndRefundsTheRest() external {
        _begin(1);
        _submitAll(1);
        _endsWith(_scored(1, HALVING, 0), "", POOL - REWARD);
        VM.assertEq(_member(address(this)).unclaimedWei, uint256(POOL - REWARD), "refund");
    }

    function testThreeIdleRoundsInARowEndIt() external {
        for (uint32 round = 1; round < 6; ++round) {
            _submitAll(round);
            _finalize(round == 3 ? _result(round) : _idle(round));
        }
        _submitAll(6);
        _endsWith(_idle(6), "too few usable updates", POOL);
    }

    function testAShortFederationThatLearnedNothingSaysSo() external {
        _begin(1);
        _submitAll(1);
        _endsWith(_idle(1), "too few usable updates", POOL);
    }

    function testNothingMovesAfterTheEnd() external {
        _wait(DEADLINE_S);
        VM.expectEmit();
        emit F.Ended("budgets spent", POOL);
        fed.close("budgets spent");
        bytes[10] memory calls = [
            abi.encodeCall(fed.admit, (new F.Admission[](0))),
            abi.encodeCall(fed.start, ()),
            abi.encodeCall(fed.close, ("again")),
            abi.encodeCall(fed.join, ()),
            abi.encodeCall(fed.submit, (1, _cid(0), 0)),
            abi.encodeCall(fed.closeRound, (1)),
            abi.encodeCall(fed.leave, ()),
            abi.encodeCall(fed.replace, (A, B, "age1")),
            abi.encodeCall(fed.fund, ()),
            abi.encodeCall(fed.approve, (A, B))
        ];
        for (uint256 i; i < calls.length; ++i) {
            if (i == calls.length - 1) VM.prank(VM.addr(KEY_LOW));
            (, bytes memory reply) = address(fed).call(calls[i]);
            VM.assertEq(reply, abi.encodeWithSelector(F.WrongPhase.selector, F.Phase.Ended), "error");
        }
    }

    function testAReasonIsNeitherEmptyNorLong() external {
        _refused(F.BadLength.selector, abi.encode(0));
        fed.close("");
        _refused(F.BadLength.selector, abi.encode(513));
        fed.close(string(new bytes(513)));
    }

    function testClosingWaitsUntilTheRoundIsPaid(uint8 seed) external {
        for (uint160 submitted; submitted < 4; ++submitted) {
            if (submitted == seed % 4) _closesLater();
            if (submitted < 3) _submit(address(uint160(A) + submitted), 1);
        }
        _endsWith(_scored(1, HALVING, 0), "closed by the owner", POOL - REWARD);
        _withdraw(A);
        VM.assertEq(A.balance, REWARD + STAKE, "pay and stake");
    }

    function testClosingInTheLastRoundLeavesTheReasonEmpty() external {
        _begin(1);
        _closesLater();
        _submitAll(1);
        _endsWith(_result(1), "", POOL);
    }

    function testTheOwnerCannotCloseOverWorkThatCanBePaid() external {
        _submit(A, 1);
        _wait(DEADLINE_S - 1);
        _closesLater();
        _submit(B, 1);
        _wait(TIMEOUT_S);
        _closesLater();
        fed.closeRound(1);
        _wait(TIMEOUT_S - 1);
        _closesLater();
    }

    function testTheUpdateOfAPeerThatLeftStillHoldsOffTheEnd() external {
        _submit(A, 1);
        _leave(A);
        _leave(B);
        _closesLater();
        _leave(C);
        fed.close("too few peers");
        _isAt(F.Phase.Ended, 1);
    }

    function testTheOwnerClosesAtOnceInSetup() external {
        _deploy(9);
        _admit(A, 1, "");
        _join(A, STAKE);
        fed.close("no interest");
        _isAt(F.Phase.Ended, 0);
    }

    function testTheOwnerClosesARoundThatMissedItsDeadline() external {
        _submit(A, 1);
        _closesLater();
        _wait(DEADLINE_S);
        fed.close("too few peers");
        _isAt(F.Phase.Ended, 1);
    }

    function testTheOwnerClosesAtOnceWhenTooFewPeersAreLeft() external {
        _submitAll(1);
        F.Result memory result = _result(1);
        result.penalties = new F.Penalty[](2);
        (result.penalties[0], result.penalties[1]) = (F.Penalty(B, false), F.Penalty(C, false));
        _finalize(result);
        _submit(A, 2);
        fed.close("too few peers");
        _isAt(F.Phase.Ended, 2);
    }

    function testLostAggregatorsDoNotLockThePool(uint8 submitted) external {
        for (uint160 i; i < submitted % 4; ++i) _submit(address(uint160(A) + i), 1);
        _closesLater();
        _closeAfterTimeout();
        fed.withdraw();
        VM.assertEq(address(this).balance, POOL, "refund");
    }

    function testALostOwnerDoesNotLockTheStakesInSetup(bool staked, bool left) external {
        stakeWei = staked ? STAKE : 0;
        _deploy(9);
        _wait(365 days);
        _admit(A, 1, "");
        _join(A, stakeWei);
        if (left) _leave(A);
        _abandonedAfter(TIMEOUT_S, POOL);
        if (staked) _withdraw(A);
        VM.assertEq(A.balance, uint256(stakeWei), "stake");
    }

    function testAnyPeerEndsAnAbandonedRound(bool staked, bool suspended, bool left, uint8 submitted) external {
        stakeWei = staked ? STAKE : 0;
        _begin(9);
        _admit(D, 1, "");
        _join(D, stakeWei);
        _submit(D, 1);
        _submitAll(1);
        F.Result memory result = _scored(1, HALVING, 0);
        if (suspended) result.penalties = _penalised(1, A, false).penalties;
        _finalize(result);
        if (left) _leave(A);
        for (uint160 i; i < submitted % 4; ++i) _submit(address(uint160(B) + i), 2);
        _abandonedAfter(DEADLINE_S + TIMEOUT_S, POOL - REWARD);
        _withdraw(A);
        VM.assertEq(A.balance, REWARD + stakeWei, "pay and stake");
    }

    function testAPeerThatNeverJoinedCannotEndIt() external {
        _admit(D, 1, "");
        _wait(365 days);
        _refused(F.NotOwner.selector, abi.encode(D));
        VM.prank(D);
        fed.close("abandoned");
    }

    function _abandonedAfter(uint256 timeS, uint256 refundWei) private {
        _wait(timeS - 1);
        _refused(F.NotOwner.selector, abi.encode(A));
        VM.prank(A);
        fed.close("a peer's words");
        _wait(1);
        VM.expectEmit();
        emit F.Ended("abandoned", refundWei);
        VM.prank(A);
        fed.close("a peer's words");
    }

    function _closesLater() private {
        F.Phase phase = _state().phase;
        VM.expectEmit();
        emit F.Closing("early");
        fed.close("early");
        _isAt(phase, 1);
    }

    function _endsWith(F.Result memory result, string memory reason, uint256 refundWei) private {
        bytes[] memory signatures = _quorum(result);
        VM.expectEmit();
        emit F.Ended(reason, refundWei);
        fed.finalize(result, signatures);
        _isAt(F.Phase.Ended, result.round);
    }

    function _idle(uint32 round) private view returns (F.Result memory result) {
        result = _result(round);
        result.model = fed.model();
    }
}
